"""A user function that is serialized with its source, so that workers and checkpoints run the same code."""

import sys
import sysconfig
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from importlib import import_module, invalidate_caches
from pathlib import Path, PurePosixPath
from typing import Any, Self

from pydantic import Field, PrivateAttr

from cfg_core.errors import InputError
from cfg_core.user_code.calling import accepts_argument, validate_signature, wrap_user_errors
from cfg_core.user_code.dependencies import ABSENT, ANY_CONTENT, LISTING_PREFIX, compute_dependency_key, get_path
from cfg_core.user_code.hooks import trace_scope
from cfg_core.user_code.imports import call_with_module_reuse
from cfg_core.user_code.live import LIVE_MODULE, get_live_object, get_snapshot
from cfg_core.user_code.locations import get_absolute_path
from cfg_core.user_code.modules import remove_user_modules
from cfg_core.user_code.relocation import (
    find_root,
    get_mirrored_path,
    link_dependencies,
    relocate_dependencies,
    select_required_files,
)
from cfg_core.user_code.session import get_session, pause_tracing
from cfg_core.user_code.sources import collect_sources, has_sources, list_python_files, locate_package
from cfg_core.user_code.trace import Trace
from cfg_core.utils.base_config import BaseConfig
from cfg_core.utils.cache import commit_directory, create_scratch_directory, get_cache_directory
from cfg_core.utils.hashing import compute_hash


class UserCode(BaseConfig):
    """A reference to a user function, with its source code and the digests of the files that it reads.

    For a live object, it has only the digest of a snapshot, which must be in the memory of the process that runs it.

    Attributes:
        module: The name of the function's module, or `LIVE_MODULE`.
        function: The function's name.
        sources: The source text by path relative to `root`. It is empty for an installed package.
        installed: The digest of an installed package's source or of a live object's snapshot, or else None.
        root: The directory that contains the top-level module or package.
        dependencies: The digest of each other module, file and directory listing that the code reads.
            `get_dependency_key` populates it.
    """

    module: str
    function: str
    sources: dict[str, str]
    installed: str | None
    root: str
    dependencies: dict[str, str] = Field(default_factory=dict)
    # The stored file that this code was loaded from. Replanning cannot extend the `dependencies` of stored code.
    # Private attributes are pickled, so workers receive this too.
    _restored_from: str | None = PrivateAttr(None)

    @cached_property
    def key(self) -> str:
        """The digest of the source code only. `extend_key` adds the dependencies, which a result's key must cover."""
        if self.is_live:  # Its name depends on the other live objects of the study.
            return compute_hash(self.installed)
        return compute_hash(self.module, self.function, self.sources, self.installed)

    @property
    def is_live(self) -> bool:
        """Whether it is a live object. That is the module or function to call, and never its factory."""
        return self.module == LIVE_MODULE

    def get_dependency_key(self) -> str | None:
        """Return the digest of the other modules, files and listings that the code reads, or None if there are none.

        For code from `from_reference`, the first call fills `dependencies` with what has been read so far, so call the
        user function on test inputs before it. A file that is first read later causes the study to be planned again.
        """
        session = get_session()
        if any(code is self for code in session.unresolved_code):
            session.unresolved_code = [code for code in session.unresolved_code if code is not self]
            trace = self._get_trace()
            with pause_tracing():
                self.dependencies.update(trace.compute_digests())
            if trace.covered is None:
                trace.covered = dict(self.dependencies)
        return compute_dependency_key(self.dependencies)

    def extend_key(self, key: str) -> str:
        """Return `key` combined with `get_dependency_key`, or unchanged if the code has no dependencies."""
        dependency_key = self.get_dependency_key()
        return compute_hash(key, dependency_key) if dependency_key else key

    def declare_paths(self, paths: Iterable[str]) -> None:
        """Exclude the files at or below `paths`, which a config value passes to the function, from its dependencies.

        The caller's cache key must cover them. They then do not affect the keys of the function's other uses.
        """
        self._get_trace().declared_paths.update(paths)

    def add_path_dependencies(self, path: str) -> str | None:
        """Add the file `path`, or all files below the directory `path`, to `dependencies`.

        This first calls `get_dependency_key`, so call the user function on test inputs before it.

        Returns:
            A digest of their content and of their paths relative to `path`, or None if there are no such files.
        """
        self.get_dependency_key()
        trace = self._get_trace()
        with pause_tracing():
            digests = trace.compute_path_digests(path)
        self.dependencies.update(digests)
        trace.covered = digests | (trace.covered or {})
        return compute_hash({file.removeprefix(path): value for file, value in digests.items()}) if digests else None

    @classmethod
    def from_reference(cls, reference: str, key: str) -> Self:
        """Read a function's source, with the source of every sibling module that it imports, and trust it.

        The source is copied to the cache (`mark_trusted`) and is not run. Any earlier import of the same code is
        discarded. For an installed package, only a digest of the source is stored.

        Args:
            reference: `package.module:function`, `file.py:function`, or the reference of a live object.
            key: The config key to name in errors.

        Raises:
            InputError: If the module or the live object does not exist, or the module has a syntax error.
        """
        location, _, function = reference.rpartition(":")
        if location == LIVE_MODULE:
            digest = get_live_object(reference, key).digest
            code = cls(module=location, function=function, sources={}, installed=digest, root=str(Path.cwd()))
            get_session().unresolved_code.append(code)
            return code

        if location.endswith(".py"):
            module = Path(location).stem
            top_level_path = Path(location).absolute()
        else:
            module = location
            top_level_path = locate_package(location.partition(".")[0])
        if not top_level_path.exists():
            raise InputError(
                f"{key}: cannot find {location}. Set {key} to package.module:function or file.py:function."
            )

        root = top_level_path.parent
        if any(root == Path(sysconfig.get_path(kind)) for kind in ("purelib", "platlib")):
            sources = {}
            installed = compute_hash([path.read_text("utf-8") for path in list_python_files(top_level_path)])
        else:
            sources = collect_sources(top_level_path, key)
            installed = None

        code = cls(module=module, function=function, sources=sources, installed=installed, root=str(root))
        code.mark_trusted()
        get_session().unresolved_code.append(code)
        # Files that the module reads on import, such as weights, may have changed since the last import.
        code.unload_function()
        return code

    def mark_trusted(self) -> None:
        """Copy the source to this machine's cache, which permits stored copies of it to run without `trust_code`."""
        self._write_sources(self._cached_source_directory)

    def _write_sources(self, directory: Path) -> None:
        """Write the files of `sources` to `directory` atomically, replacing it unless it already contains them.

        Raises:
            InputError: If a source path is absolute or contains "..".
        """
        with create_scratch_directory() as scratch:
            for name, text in self.sources.items():
                if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
                    raise InputError(
                        f"The stored source file {name} is outside the code's root directory. "
                        "Source paths must be relative and must not contain '..'."
                    )
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_text(text, "utf-8")
            commit_directory(scratch, directory)

    def require_trust(self, stored_path: str, trust_code: bool) -> None:
        """Check that code which was loaded from a stored file may run, and locate its dependencies.

        If its project has moved, `root` and the paths in `dependencies` are updated in place. The code gets a new
        trace, so it is imported again on its next use.

        Args:
            stored_path: The path or URI of the checkpoint or study that contains the code.
            trust_code: Whether the user passed `trust_code`.

        Raises:
            InputError: If `trust_code` is False and no study on this machine has referenced the same code, if a
                dependency has changed, or if the code is a live object that this process no longer holds.
        """
        if self.is_live:  # Only a snapshot that the caller made can run, so there is no stored code to trust.
            get_snapshot(self.installed, self.function, stored_path)
        elif not (trust_code or self._cached_source_directory.is_dir()):
            raise InputError(
                f"{stored_path} would run the code {self.module}:{self.function}, which no study on this machine has "
                "used. If you trust its author, allow it with --trust-code, or trust_code=True."
            )

        self._restored_from = stored_path
        if self.dependencies:
            with pause_tracing():
                root = find_root(self.root, self.sources, self.dependencies, stored_path)
                # The fields are frozen to keep cache keys stable. No key depends on a location, so this update is safe.
                vars(self).update(root=root, dependencies=relocate_dependencies(self.dependencies, self.root, root))
        trace = self._create_trace()
        with pause_tracing():
            self._reject_changes(trace, self._find_changed_files(trace))

    def _find_changed_files(self, trace: Trace) -> list[str]:
        """Return the dependencies whose content differs from the stored digest.

        A file whose directory is missing, as on another machine, is skipped here and checked when the code reads it.
        """
        changed = []
        for dependency, expected in self.dependencies.items():
            # A listing omits the files that the study generated, so its digest cannot be compared here.
            if dependency.startswith(LISTING_PREFIX) or expected == ANY_CONTENT or not Path(dependency).parent.is_dir():
                continue
            if trace.compute_digest(dependency) != expected:
                changed.append(dependency)
        return changed

    def _reject_changes(self, trace: Trace, changed: list[str]) -> None:
        """Raise InputError if `changed`, the dependencies that differ since the code was stored, is not empty."""
        if changed:
            raise InputError(
                f"{trace.restored_from} was saved before {get_path(changed[0])} was edited, added or removed, and "
                f"{trace.name} reads that file. Undo the change, or run the study again."
            )

    @property
    def _cached_source_directory(self) -> Path:
        """The cache directory for this machine's copy of the source. It exists only if the code is trusted."""
        return get_cache_directory("code") / self.key

    def accepts_argument(self, name: str) -> bool:
        """Return True if the function accepts the keyword argument `name`. This imports the function if necessary."""
        return accepts_argument(self.load_function(), name)

    def validate_signature(self, key: str, available_names: Collection[str]) -> None:
        """Load the function and validate its signature against `available_names`. Errors name the config `key`."""
        with wrap_user_errors(key):
            validate_signature(self.load_function(), key, available_names)

    def call_factory(self, **available_arguments: Any) -> Any:
        """Call the function with those of `available_arguments` that it accepts, and return the object it builds.

        The user's modules stay in `sys.modules`, because that object may need them later.
        """
        return self._invoke(available_arguments, keeps_modules=True)

    def call_function(self, **available_arguments: Any) -> Any:
        """Call the function with those of `available_arguments` that it accepts, and return its result.

        The user's modules are removed from `sys.modules` afterwards, so the result must not depend on them.
        """
        return self._invoke(available_arguments, keeps_modules=False)

    def _invoke(self, available_arguments: dict[str, Any], keeps_modules: bool) -> Any:
        """Load the function, call it with those of `available_arguments` that it accepts, and record its file accesses.

        If `keeps_modules`, the user's modules stay in `sys.modules` after the call.
        """
        function = self.load_function()
        arguments = {name: value for name, value in available_arguments.items() if accepts_argument(function, name)}
        return self._run_traced(partial(function, **arguments), keeps_modules)

    def _run_traced(self, function: Callable[[], Any], keeps_modules: bool) -> Any:
        """Return `function()`, attributing its file accesses to this code.

        If a user module fails on a second import, the call is retried with the module's previous instance. If
        `keeps_modules`, the user's modules stay in `sys.modules` after the call.

        Raises:
            InputError: If code from a checkpoint or a stored study fails because one of its dependencies is missing.
        """

        def run_in_scope() -> Any:
            with self.track_calls(keeps_modules):
                return function()

        try:
            return call_with_module_reuse(self._get_trace(), run_in_scope)
        except (FileNotFoundError, ImportError) as error:
            missing_files = [path for path in select_required_files(self.dependencies) if not Path(path).is_file()]
            if not (self._restored_from and missing_files):
                raise
            raise InputError(
                f"{self._restored_from} needs {missing_files[0]}, which {self.module}:{self.function} reads and which "
                f"is missing ({error}). If its project has moved, load it with that as the working directory."
            ) from None

    @contextmanager
    def track_calls(self, keeps_modules: bool = False) -> Iterator[None]:
        """Run the block with this code's module instances, and attribute its file accesses to this code.

        Args:
            keeps_modules: Whether the code's modules stay in `sys.modules`, for an object that the block returns.

        Raises:
            InputError: If stored code reads a file that replaces a dependency, or is new in a directory that it lists.
        """
        trace = self._get_trace()
        with trace_scope(trace, keeps_modules):
            yield
        if trace.restored_from and trace.unverified_reads:
            trace.unverified_reads.clear()
            with pause_tracing():
                self._reject_changes(trace, trace.find_substituted_reads() + trace.find_added_reads())

    def load_function(self) -> Any:
        """Return the function, importing it once per run of a study.

        Unless it is in an installed package, the import marks the code as trusted and moves its source directory to the
        front of `sys.path`. Trust is not checked here: call `require_trust` first for code from a stored file.
        """
        trace = self._get_trace()
        if trace.function is None and self.is_live:
            trace.function = self.restore_live_object(None)
        if trace.function is None:
            if self.sources:
                with pause_tracing():
                    directory = str(self._prepare_import_directory())
                sys.path[:] = [directory, *(entry for entry in sys.path if entry != directory)]
                invalidate_caches()
            trace.function = self._run_traced(
                lambda: getattr(import_module(self.module), self.function), keeps_modules=False
            )
        return trace.function

    def restore_live_object(self, device: Any) -> Any:
        """Return a new copy of the live object, on `device` as `Snapshot.restore_callable` defines it."""
        snapshot = get_snapshot(self.installed, self.function, self._restored_from or "This study")
        trace = self._get_trace()
        if not self._restored_from:
            remove_user_modules()  # An import statement in the copy then reads its file, which becomes a dependency.
        with self.track_calls(keeps_modules=True), pause_tracing():
            return snapshot.restore_callable(device, module_name=str(trace.installed_package))

    def _prepare_import_directory(self) -> Path:
        """Mark the code as trusted, and return the directory from which to import it.

        That is `root` if its source files are unchanged. Otherwise it is a copy of `sources` in the cache, with
        symbolic links through which paths relative to `__file__` still reach the dependencies.
        """
        self.mark_trusted()
        if has_sources(Path(self.root), self.sources):
            return Path(self.root)
        inputs = sorted(path for path, expected in self.dependencies.items() if expected not in (ABSENT, ANY_CONTENT))
        if not inputs:
            return self._cached_source_directory
        mirror_directory = get_cache_directory("code") / compute_hash(self.key, self.root, inputs)
        directory = get_mirrored_path(Path(self.root), mirror_directory)
        directory.parent.mkdir(parents=True, exist_ok=True)
        self._write_sources(directory)
        link_dependencies(inputs, mirror_directory)
        return directory

    def unload_function(self) -> None:
        """Discard the imported modules and their state, so that `load_function` imports them again."""
        trace = self._get_trace()
        trace.function = None
        trace.modules = {}

    def _get_trace(self) -> Trace:
        """Return the session's record of this code's file accesses and modules.

        A new one is created if there is none, or if it was built with another version of one of `dependencies`.
        """
        trace = get_session().traces.get(self.key)
        if trace is None or trace.conflicts_with(self.dependencies):
            return self._create_trace()
        return trace

    def _create_trace(self) -> Trace:
        """Create a record of this code's file accesses and modules, which replaces any previous one in the session.

        If `dependencies` is already final, the trace marks them as covered by the cache key.
        """
        session = get_session()
        trace = session.create_trace(self.key, name=f"{self.module}:{self.function}", root=self.root)
        for root in (Path(self.root), self._cached_source_directory):
            trace.source_paths.update(get_absolute_path(root / name) for name in self.sources)
        trace.restored_from = self._restored_from
        if self.is_live:  # The stack frames of its copies have this module name.
            trace.installed_package = f"{LIVE_MODULE}{self.key}"
        elif not self.sources:
            trace.installed_package = self.module.partition(".")[0]
        if not any(code is self for code in session.unresolved_code):
            trace.covered = dict(self.dependencies)
        return trace
