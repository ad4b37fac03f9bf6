"""Cerebras: its backend, and the debug arguments file."""

import importlib
import os
import tempfile
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch

from shim.backends.base import Backend, Folder, require_sdk
from shim.errors import BackendError, OptionsError
from shim.options.backend_names import BackendType


def require(purpose: str = "backend='csx'") -> None:
    require_sdk("cerebras.pytorch", purpose, "Run `pip install cerebras-pytorch`.")


def cstorch() -> Any:
    return importlib.import_module("cerebras.pytorch")


class CsxBackend(Backend):
    """The Cerebras backend. It makes cstorch's backend, or uses the one that the program has made.

    Args:
        artifact_dir: The folder for the run's artifacts. The default is cstorch's.
        compile_dir: The folder for cstorch's compilation results.
        compile_only: Whether cstorch compiles the model without running it.
        validate_only: Whether cstorch only checks that the model can be traced.
        cluster_config: cstorch's configuration of the cluster.

    If cstorch already has a backend, it is an error to give any argument but `artifact_dir`.
    """

    name = BackendType.CSX
    backend_type = BackendType.CSX

    def __init__(
        self,
        artifact_dir: Folder = None,
        compile_dir: str | None = None,
        compile_only: bool = False,
        validate_only: bool = False,
        cluster_config: Any = None,
    ) -> None:
        require()
        arguments = {
            "compile_dir": compile_dir,
            "compile_only": compile_only,
            "validate_only": validate_only,
            "cluster_config": cluster_config,
        }
        given = {name: value for name, value in arguments.items() if value}
        sdk_backend = cstorch().current_backend(raise_exception=False, raise_warning=False)
        if sdk_backend is None:
            folder = None if artifact_dir is None else os.fspath(artifact_dir)
            sdk_backend = cstorch().backend("CSX", artifact_dir=folder, **given)
        elif given or not sdk_backend.is_csx:
            raise BackendError(
                f"cstorch already has a {sdk_backend.backend_type.name} backend, and allows one in "
                "a process. If it is CSX, call shim.backend('csx') with no arguments to use it."
            )
        super().__init__(artifact_dir or sdk_backend.artifact_dir)

    @classmethod
    def _require(cls) -> None:
        require()

    @property
    def artifact_dir(self) -> Path:
        return Path(cstorch().backend().artifact_dir)

    @artifact_dir.setter
    def artifact_dir(self, folder: str | os.PathLike[str]) -> None:
        cstorch().backend().artifact_dir = Path(folder)

    @property
    def torch_device(self) -> torch.device:
        device: torch.device = cstorch().backend().torch_device
        return device

    @property
    def is_tracing(self) -> bool:
        return bool(cstorch().backend().is_tracing)

    @property
    def is_e2e_execution(self) -> bool:
        return bool(cstorch().backend().is_e2e_execution)

    @property
    def retrace_every_iteration(self) -> bool:
        return bool(cstorch().backends.csx.debug.retrace_every_iteration)

    @property
    def cluster_config(self) -> Any:
        return cstorch().backend().cluster_config


def get_default_inis() -> dict[str, bool | int]:
    """Return the Cerebras compiler settings that suit vision models.

    They are meant as the `defaults` of `update_runconfig_debug_args_path`.
    """
    return {
        "ws_cv_auto_inis": True,
        "ws_opt_target_max_actv_wios": 16,
        "ws_opt_max_wgt_port_group_size": 8,
        "ws_run_memoize_actv_mem_mapping": True,
        "ws_opt_bidir_act": False,
        "ws_variable_lanes": True,
    }


def update_runconfig_debug_args_path(
    params: MutableMapping[str, Any], defaults: Mapping[str, bool | int | float | str]
) -> None:
    """Merge `defaults` into the run's debug arguments file, and record its path in `params`.

    The file and its folder are made if they do not exist, and the write is atomic.

    Args:
        params: The run's parameters. The file is `params["runconfig"]["debug_args_path"]`, or else
            `.debug_args.proto` in the folder `params["runconfig"]["model_dir"]`.
        defaults: Compiler settings by name, such as those of `get_default_inis()`. A setting that
            the file already has keeps its value.
    """
    runconfig = params.get("runconfig") or {}
    if not (runconfig.get("debug_args_path") or runconfig.get("model_dir")):
        raise OptionsError("params['runconfig'] has neither 'debug_args_path' nor 'model_dir'.")
    require("update_runconfig_debug_args_path")
    debug_args = importlib.import_module("cerebras.appliance.utils.debug_args")
    ini_class = importlib.import_module("cerebras.appliance.utils.ini").INI
    given_path = runconfig.get("debug_args_path")
    path = Path(given_path) if given_path else Path(runconfig["model_dir"], ".debug_args.proto")
    try:
        arguments = debug_args.get_debug_args(str(path) if path.exists() else None)
    except importlib.import_module("google.protobuf.text_format").ParseError as error:
        raise OptionsError(f"{path} is not a debug arguments file: {error}") from None
    existing = ini_class()
    existing.merge_from(arguments)
    missing = {name: value for name, value in defaults.items() if name not in dict(existing)}
    ini_class(**missing).propagate(arguments)

    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        debug_args.write_debug_args(arguments, str(draft))
        draft.replace(target)
    runconfig["debug_args_path"] = str(path)
