"""What all adapters share of a call: its checks, its plan and its explanation. And NumPy's."""
