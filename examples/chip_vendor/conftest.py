"""The vendor's own pytest settings. None of them meets the harness's."""


def pytest_addoption(parser):
    parser.addoption("--dtype", default="float32")
