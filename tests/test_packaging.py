import ast
import email
import importlib.metadata
import re
import subprocess
import sys
import zipfile

import pytest

from tests.support.checkout import copy_checkout
from tests.support.processes import REPOSITORY


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, which so proves complete too."""
    checkout = copy_checkout(tmp_path_factory.mktemp("checkout"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation"], cwd=checkout, check=True)
    with zipfile.ZipFile(next(checkout.glob("dist/*.whl"))) as archive:
        yield archive


def read_metadata(wheel, name):
    return wheel.read(f"maxtext_checkpointing-0.2.0.dist-info/{name}").decode()


def test_the_wheel_holds_the_code_and_the_configs_and_nothing_else(wheel):
    code = {path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("MaxText/**/*.py")}
    configs = {path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("configs/**/*.yml")}
    packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert packaged == code | {f"MaxText/{name}" for name in configs} | {"MaxText/compiling/h100.txtpb"}


def test_an_installed_wheel_finds_its_configs_from_any_folder(wheel, tmp_path):
    wheel.extractall(tmp_path / "site")
    program = (
        "from MaxText import pyconfig\n"
        "print(pyconfig.configs_folder(), pyconfig.initialize(['quickstart.yml']).run_name)"
    )
    env = {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env, text=True)
    assert printed == f"{tmp_path}/site/MaxText/configs quickstart\n"


def test_the_wheel_declares_its_commands_and_dependencies(wheel):
    assert "maxtext-train = MaxText.train:main" in read_metadata(wheel, "entry_points.txt")
    assert "maxtext-ckpt = MaxText.ckpt.__main__:main" in read_metadata(wheel, "entry_points.txt")
    requirements = email.message_from_string(read_metadata(wheel, "METADATA")).get_all("Requires-Dist")
    core = [requirement for requirement in requirements if "extra ==" not in requirement]
    assert len(core) == (REPOSITORY / "requirements.txt").read_text().count(">=")
    assert 'jax[tpu]; extra == "tpu"' in requirements


def imported_modules():
    for file in REPOSITORY.glob("MaxText/**/*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Import(names=names):
                    yield from (alias.name for alias in names)
                case ast.ImportFrom(module=name, level=0):
                    yield name
                case ast.Call(func=ast.Name(id="require"), args=[ast.Constant(value=name), *_]):
                    yield name


def package_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_every_package_that_is_imported_is_declared_and_locked(wheel):
    requirements = email.message_from_string(read_metadata(wheel, "METADATA")).get_all("Requires-Dist")
    declared = {package_name(line) for line in requirements if 'extra == "dev"' not in line}
    providers = importlib.metadata.packages_distributions()
    providers |= {"google": ["protobuf"], "orbax": ["orbax-checkpoint"]}  # namespaces of many packages
    providers |= {"ray": ["ray"]}  # which has an environment of its own
    modules = {name.partition(".")[0] for name in imported_modules()}
    modules -= {"MaxText", *sys.stdlib_module_names, "torch"}  # which the user of `bench --torch` brings
    assert {"jax", "etils", "pyarrow"} <= modules
    assert {name for name in modules if not declared & set(map(package_name, providers[name]))} == set()
    locked = re.findall(r"^([\w.-]+)==", (REPOSITORY / "requirements.lock").read_text(), re.MULTILINE)
    assert set(map(package_name, requirements)) <= {*locked, "ray"}
