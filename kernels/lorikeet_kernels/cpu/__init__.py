"""The native back end: the pass is recorded once, and C++ replays it in one call a step."""
