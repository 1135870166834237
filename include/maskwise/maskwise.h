// The whole public interface of maskwise.
#pragma once

#include <maskwise/attention.h>
#include <maskwise/check.h>
#include <maskwise/encoder.h>
#include <maskwise/explain.h>
#include <maskwise/mask.h>
#include <maskwise/plan.h>
#include <maskwise/runtime.h>
#include <maskwise/view.h>
