"""The steps of a model's start that come before its runtime. None imports the slow parts of the router."""
