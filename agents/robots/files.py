"""Finding and opening a file of settings: our TOML, a `deploy.yaml`, or legged_gym's YAML."""

from collections.abc import Sequence

import msgspec

from policyrunner.agents.contract.settings import read_overrides
from policyrunner.agents.errors import ContractError
from policyrunner.agents.robots.declarations import Declaration
from policyrunner.agents.robots.deploy import read_deploy
from policyrunner.agents.robots.description import Body, SettingsFile
from policyrunner.agents.robots.legged_gym import read_legged_gym
from policyrunner.policies.limits import Limits
from policyrunner.policies.policy import Policy
from policyrunner.policies.support.files import PathLike, as_path


def read_settings(path: PathLike) -> SettingsFile:
    """The file that `settings=` names."""
    if (file := as_path(path)).suffix.lower() not in (".yaml", ".yml"):
        return SettingsFile(file, read_overrides(file))
    from policyrunner.policies.support.configs import read_yaml

    data = read_yaml(file, Limits.from_environment())
    if not isinstance(data, dict) or not {"observations", "joint_ids_map", "kps"} & data.keys():
        raise ContractError(
            f"{file}: this is neither a deploy.yaml (with `observations`) nor legged_gym's (with `kps`); "
            "give one of those, or the TOML that `policyrunner check --write-contract FILE` starts"
        )
    return SettingsFile(file, data)


def settings_beside(policy: Policy) -> SettingsFile | None:
    """The `params/deploy.yaml` of a model's run: beside its folder, as for `exported/`, or else in it."""
    folders = policy.path.absolute().parents if policy.path else ()
    files = (folder / "params" / "deploy.yaml" for folder in list(folders)[:2])
    return next((read_settings(file) for file in files if file.is_file()), None)


def from_yaml(file: SettingsFile, body: Body, named: Sequence[str]) -> Declaration:
    """What a trainer's YAML says. `named` are the network's joints, if the model itself names them."""
    found = Declaration(str(file.path))
    try:
        if "kps" in file.data:  # type: ignore[operator]
            read_legged_gym(found, file.data, body)
        else:
            read_deploy(found, file.data, body, named)
    except msgspec.ValidationError as error:
        raise ContractError(f"{file.path}: {error}; correct it, or copy it from the run again") from None
    return found
