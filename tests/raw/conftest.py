import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


@pytest.fixture
def shell(tmp_path):
    config = Config(HistoryManager={"enabled": False})
    shell = InteractiveShell.instance(config=config, ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext labkit\nbase = 10").raise_error()
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
