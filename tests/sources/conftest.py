from tests.cli.conftest import scratch_folder

__all__ = ["scratch_folder"]
