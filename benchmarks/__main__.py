"""Time optcompile beside its peers, and check the speed targets."""

import argparse
import importlib
import os
import time
import warnings

WORKLOADS = (
    "small",
    "large",
    "ode",
    "batch",
    "refit",
    "tall",
    "fitting",
    "errors_in_x",
    "starts",
    "kinks",
    "train",
    "control",
    "sparse",
    "cold",
    "edit",
    "rerun",
    "leaves",
    "nist",
    "verdicts",
    "toolbox",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument(
        "--only",
        default="",
        metavar="SUBSTRING",
        help="run only the contenders whose name contains this; such a run is not saved",
    )
    parser.add_argument("--record", action="store_true", help="also write the tables and chart to docs/")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        if name not in WORKLOADS:
            parser.error(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.only and arguments.record:
        parser.error("--record needs every contender, so it cannot be combined with --only")
    return arguments


def prepare_process() -> None:
    """Set what NumPy and JAX read at start-up. Child processes inherit it."""
    # Holding OpenBLAS to a generic kernel would handicap SciPy.
    os.environ.pop("OPENBLAS_CORETYPE", None)
    os.environ.pop("OPENBLAS_L2_SIZE", None)
    # A cache on disk would turn first solves into second ones.
    os.environ["OPTCOMPILE_CACHE_DIR"] = ""
    os.environ["OPTCOMPILE_COMPILE"] = "always"
    os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
    # Child processes share the GPU with this one.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained")


def main() -> None:
    arguments = parse_arguments()
    prepare_process()

    import jax

    from benchmarks.harness import publish, render

    setting = publish.describe_setting()
    print(setting)
    for name in arguments.workloads or WORKLOADS:
        start = time.perf_counter()
        try:
            workload = importlib.import_module(f"benchmarks.{name}")
        except ModuleNotFoundError as error:
            print(f"\nSkipped {name}, which needs the package {error.name}.", flush=True)
            continue
        report = workload.run(arguments.only)
        print(f"\n{render.as_text(name, report)}\n({time.perf_counter() - start:.0f} s)", flush=True)
        if not arguments.only:
            publish.save(name, report, setting)
        jax.clear_caches()
    if not arguments.only:
        print(f"\nSaved {publish.results_path()}")
    if arguments.record:
        print("Recorded", *publish.record(WORKLOADS))


if __name__ == "__main__":
    main()
