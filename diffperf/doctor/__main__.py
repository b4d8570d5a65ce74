"""Print versions and each backend's state, and check the usable ones against float64 on this machine."""

import argparse
import platform
import sys

import torch

import diffperf
from diffperf.backends import registry, self_test
from diffperf.doctor import kernel_tests


def _report_backend(name: str) -> bool:
    """Print the backend's state, and cache its results for `auto`. Return False if it loads but fails a check."""
    try:
        loaded = registry.load_backend(name)
    except registry.BackendUnavailableError as error:
        print(f"{name}: unavailable: {error}")
        return True
    device, is_correct = torch.device(loaded.device_types[0]), True
    if reason := registry.get_unavailable_reason(name, device.type):
        print(f"{name}: unavailable: {reason}")
        return True
    print(f"{name}: {loaded.detail}")
    for family in kernel_tests.collect_examples():
        if registry.get_unavailable_reason(name, device.type, family):
            continue
        is_correct &= _report_family(name, family, device)
    return is_correct


def _report_family(backend: str, family: str, device: torch.device) -> bool:
    results = kernel_tests.check_family(backend, family, device)
    for outcome, detail in results:
        print(f"  {'ok    ' if outcome == 'passed' else 'FAILED'} {family:10} {detail}", flush=True)
    if backend != "cpu":
        self_test.store_result(backend, family, device, kernel_tests.select_worst(results))
    return kernel_tests.select_worst(results).outcome == "passed"


def _report_choices(device_type: str) -> None:
    families: dict[str, list[str]] = {}
    for family in kernel_tests.collect_examples():
        families.setdefault(registry.resolve_backend("auto", device_type, family), []).append(family)
    print(f"auto on {device_type}: " + "; ".join(f"{name} for {', '.join(each)}" for name, each in families.items()))


def main() -> None:
    argparse.ArgumentParser(prog="python -m diffperf.doctor", description=__doc__).parse_args()
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    print(f"diffperf {diffperf.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"{platform.system()} {platform.machine()}, {torch.get_num_threads()} threads, {', '.join(gpus) or 'no GPU'}")
    is_correct = [_report_backend(name) for name in registry.LOADERS]
    if gpus:
        print("CUDA graphs:")
        is_correct.append(_report_family(*self_test.CUDA_GRAPH, torch.device("cuda", torch.cuda.current_device())))
    try:
        if registry.get_environment_backend() != "auto":
            print(f"DIFFPERF_BACKEND={registry.get_environment_backend()} replaces auto")
        for device_type in ["cpu", "cuda"] if gpus else ["cpu"]:
            _report_choices(device_type)
    except (ValueError, registry.BackendUnavailableError) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if all(is_correct) else 1)


if __name__ == "__main__":
    main()
