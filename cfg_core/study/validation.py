"""Checks that a study may write to its output directory."""

import os

from cfg_core.config.loading import STUDY_FILE, load_stored_values
from cfg_core.config.schema import StudyConfig
from cfg_core.errors import InputError
from cfg_core.reporting.files import GENERATED_FILES
from cfg_core.search.plan import Plan
from cfg_core.storage.manifest import MANIFEST_FILE
from cfg_core.storage.output_directory import contains_study_files, has_foreign_manifest, read_all_manifests
from cfg_core.storage.store import Store
from cfg_core.user_code.live import is_live_reference


def validate_output_directory(store: Store) -> None:
    """Raise `InputError` if a study would overwrite a file in `store` that cfg-core did not write."""
    if has_foreign_manifest(store):
        raise InputError(
            f"out: {store.format_path(MANIFEST_FILE)} is not a cfg-core manifest. Move that file, or set out to "
            "another directory."
        )
    if contains_study_files(store):
        return

    for file_name in (STUDY_FILE, *GENERATED_FILES):
        if store.exists(file_name):
            raise InputError(
                f"out: {store} is not a cfg-core output directory, and contains {file_name}, which would be "
                "overwritten. Set out to a new or empty directory."
            )


def validate_data_source(plan: Plan) -> None:
    """Raise `InputError` if the output directory of `plan` holds a study of other data.

    Data is considered the same if it has the same path, which permits edits, or the same content, which permits moves.
    Live data has no path.
    """
    store = plan.store
    manifests = read_all_manifests(store)
    previous_sources = [manifest.study.data.source for manifest in manifests]
    if not manifests and store.is_file(STUDY_FILE):
        previous_sources.append(StudyConfig.from_mapping(load_stored_values(store)).data.source)

    previous_paths = [os.path.realpath(source) for source in previous_sources if not is_live_reference(source)]
    has_same_path = os.path.realpath(plan.config.data.source) in previous_paths
    has_same_content = any(manifest.data.key == plan.dataset.info.key for manifest in manifests)
    if previous_sources and not (has_same_path or has_same_content):
        raise InputError(
            f"data.source: {store} holds a study of other data, {previous_sources[0]}. Set name=... or out=... to "
            f"use another directory, or add out={store.redacted_location} to replace that study."
        )
