"""Each module connects one runtime to the harness, with a class `Driver` that implements `RuntimeDriver`."""

import importlib

from bench.peers.harness.session import RuntimeDriver


def load_driver(configuration: str) -> RuntimeDriver:
    """Import and create the driver of `configuration`. Its runtime must be installed in this environment."""
    runtime_name, _, variant = configuration.partition("_")
    driver_class = importlib.import_module(f"{__name__}.{runtime_name}").Driver
    driver: RuntimeDriver = driver_class(is_tuned=True) if variant == "tuned" else driver_class()
    return driver
