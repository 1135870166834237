"""The failure that ends the demo with one line."""


class DemoError(Exception):
    pass
