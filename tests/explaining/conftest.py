from tests.cli.conftest import files, scratch_folder, task  # noqa: F401
