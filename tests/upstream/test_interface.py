"""The check of the installed MaxText, against packages that only have its names."""

import sys

import pytest

from MaxText.checkpointing import UsageError
from MaxText.upstream import __main__ as command
from MaxText.upstream import interface


@pytest.fixture
def package(tmp_path, monkeypatch):
    root = tmp_path / "maxtext"
    for name, functions in interface.FUNCTIONS.items():
        lines = [f"def {function}({', '.join(names.split())}): pass" for function, names in functions.items()]
        lines += [f"{other} = None" for other in interface.OTHER_NAMES.get(name, "").split()]
        (path := root / f"{name.replace('.', '/')}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines))
    (root / "__init__.py").write_text("__version__ = '0.3.0'")
    monkeypatch.syspath_prepend(tmp_path)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "maxtext"]:
            del sys.modules[name]

    forget()
    yield root
    forget()


def test_a_missing_maxtext_is_explained(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "maxtext", None)
    monkeypatch.setattr(sys, "argv", ["upstream", "base.yml"])
    monkeypatch.setattr(command.logger, "propagate", True)
    assert command.main() == 2
    assert "Google's MaxText is not installed for this Python. Install maxtext==0.2.7" in caplog.text


def test_another_release_with_the_same_functions_runs_with_a_warning(package, monkeypatch, caplog):
    monkeypatch.setattr(interface.logger, "propagate", True)
    assert interface.import_maxtext().train.__name__ == "maxtext.trainers.pre_train.train"
    assert "MaxText 0.3.0 has the functions of 0.2.7" in caplog.text


def test_every_change_is_named(package):
    (package / "common/data_loader.py").write_text("def loader_exception_guard(config, retries): pass")
    (package / "configs/pyconfig.py").write_text("")
    (package / "common/grain_utility.py").unlink()
    with pytest.raises(UsageError, match=r"MaxText 0\.3\.0 differs from 0\.2\.7") as caught:
        interface.import_maxtext()
    assert "loader_exception_guard takes (config, retries), not (config)" in str(caught.value)
    assert "maxtext.configs.pyconfig has no _prepare_for_pydantic" in str(caught.value)
    assert "there is no module maxtext.common.grain_utility" in str(caught.value)


def test_a_package_that_maxtext_lacks_is_not_taken_for_a_change(package):
    (package / "utils/train_utils.py").write_text("import one_of_its_dependencies")
    with pytest.raises(UsageError, match=r"cannot be imported.*one_of_its_dependencies"):
        interface.import_maxtext()
