"""The parts of demo.py. Start with `training`, which uses maskwise as your own code would."""
