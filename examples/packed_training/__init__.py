"""The parts of demo.py. Start with `contenders`, which holds the calls to maskwise."""
