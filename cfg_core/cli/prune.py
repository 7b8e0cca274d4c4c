"""The `prune` command, which lists or deletes the stored files that no run uses."""

from cfg_core.config.schema import StudyConfig
from cfg_core.reporting.console import print_message
from cfg_core.storage.locking import lock_output_directory
from cfg_core.storage.manifest import Manifest
from cfg_core.storage.output_directory import find_unused_files, read_all_manifests, require_manifest
from cfg_core.storage.store import Store
from cfg_core.study.manifest_builder import build_manifest
from cfg_core.study.planning import plan_study
from cfg_core.study.strategy_loop import replay_plan
from cfg_core.utils.progress import track_progress


def prune_files(config: StudyConfig, delete: bool) -> None:
    """Print, and optionally delete, the files in `config.out` that neither `config` nor a recorded run uses.

    Only files that cfg-core wrote are considered. The directory is locked meanwhile.

    Args:
        config: The study whose files are retained.
        delete: Whether to delete the printed files.

    Raises:
        InputError: If `config.out` has no manifest, or another process holds its lock.
    """
    store = Store(config.out or "")
    require_manifest(store)

    with lock_output_directory(store):
        runs = read_all_manifests(store)
        unused_sizes = find_unused_files(store, [*runs, _resolve_manifest(config, runs)])
        for name, size in track_progress(unused_sizes.items(), "unused files", len(unused_sizes)):
            print_message(f"{size:>13,}  {name}")
            if delete:
                store.delete(name)

    summary = f"{len(unused_sizes)} file(s), {sum(unused_sizes.values()) / 2**20:.1f} MiB, that nothing here uses"
    if delete:
        print_message(f"Removed {summary}.")
    elif unused_sizes:
        print_message(f"{summary}. Add --delete to remove them.")
    else:
        print_message(f"{summary}.")


def _resolve_manifest(config: StudyConfig, runs: list[Manifest]) -> Manifest:
    """Return the manifest that lists the stored files of `config`.

    It is the first of `runs` with an equal config. If there is none, the study is planned, which loads its data.
    """
    for run in runs:
        if StudyConfig.from_mapping(run.study.to_dict() | {"out": config.out}) == config:
            return run

    plan = plan_study(config, trains=False)
    replay_plan(plan)
    return build_manifest(plan)
