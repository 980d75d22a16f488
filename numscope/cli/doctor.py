"""`numscope doctor`."""

import importlib.metadata
import platform

import typer

import numscope
from numscope.cli.options import JsonOption, StoreOption
from numscope.cli.printing import print_json, print_table, print_text
from numscope.errors import NumscopeError


def doctor(store: StoreOption = None, json: JsonOption = False) -> None:
    """Check each device's kernels against the reference, and show their speed.

    It exits with status 1 if a kernel fails.

    Example: numscope doctor
    """
    from numscope.kernels.doctor import check_devices

    versions = {"numscope": numscope.__version__, "python": platform.python_version()}
    versions |= {name: _version(name) for name in ("torch", "numba", "triton", "zarr", "duckdb")}
    devices, state = check_devices(), _store_state(store)
    if json:
        print_json({"versions": versions, "devices": devices, "store": state})
    else:
        print_text(", ".join(f"{name} {version}" for name, version in versions.items()) + "\n")
        print_table(
            ["device", "back end", "self-check", "copy", "summary", "summary + default recipes"],
            (
                [d.device, d.backend, "FAILED" if d.failures else "passed"]
                + [f"{v:g} GB/s" for v in (d.copy_gb_s, d.summary_gb_s, d.default_recipes_gb_s)]
                for d in devices
            ),
        )
        for failure in (failure for device in devices for failure in device.failures):
            print_text(f"Failed: {failure}", "red")
        print_text(f"\nStore: {state}")
    if any(device.failures for device in devices):
        raise typer.Exit(1)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _store_state(store: str | None) -> str:
    from numscope.store.read.store import list_runs, open_store

    try:
        return f"{len(list_runs(open_store(store)))} runs"
    except NumscopeError as error:
        return str(error)
