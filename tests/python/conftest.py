import signal
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("harness")


def pytest_configure():
    """Under `&` or nohup these signals are ignored, and what the tests start would inherit that."""
    for number in signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [i for i in items if not i.get_closest_marker("full")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """With --full, a test that cannot run has failed."""
    report = yield
    if report.skipped and item.config.getoption("--full") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"--full skips nothing, but: {report.longrepr[2]}"
    return report


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def minilm():
    """The path of a published sentence encoder, for tests marked `full`."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


@pytest.fixture(scope="session")
def exported():
    """`exported("bert")` is the folder of a small PyTorch export, for tests marked `full`."""
    root = Path(__file__).resolve().parents[2]
    sys.path.append(str(root / "tools"))

    def export(name, exporter="dynamo", size="small"):
        from export_models import export_once

        return export_once(name, size, exporter, root / ".cache" / "models")

    return export
