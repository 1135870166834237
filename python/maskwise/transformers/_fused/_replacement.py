"""The names by which the pickles of release 0.1.0 know two classes."""

from .. import _replacement

_Disarmed, _Replicate = _replacement.Replacement, _replacement.Replicate
