import textwrap

import pytest

HEAD = "import os, sys, time\nimport torch\nfrom torch import nn\n"


@pytest.fixture
def module_file(tmp_path):
    """Writes a file with a module of that class name, whose forward returns `result`."""

    def write(file, kind, result, arguments="", made="pass", inputs="x", rest=""):
        path = tmp_path / file
        path.parent.mkdir(exist_ok=True, parents=True)
        body = f"""
            class {kind}(nn.Module):
                def __init__(self, {arguments}):
                    super().__init__()
                    {made}

                def forward(self, {inputs}):
                    return {result}
            """
        path.write_text(f"{HEAD}{textwrap.dedent(body)}\n{textwrap.dedent(rest)}\n")
        return path

    return write


@pytest.fixture
def pair(module_file):
    """A problem's file and a solution's, whose modules differ only in what they return."""

    def write(result, drawn, sizes, built="", new=None, **more):
        rest = f"{sizes}\ndef get_inputs(): return [{drawn}]\ndef get_init_inputs(): return [{built}]"
        problem = module_file("a folder/problem.py", "Model", result, rest=rest, **more)
        return problem, module_file("a folder/solution.py", "ModelNew", new or result, **more)

    return write
