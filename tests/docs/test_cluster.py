"""Runs the examples in docs/guides/cluster.md against a Ray head and an S3 server on the loopback interface."""

import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from tests.docs.pages import PageRunner
from tests.execution.backends.processes import (
    BIN_DIRECTORY,
    assert_same_study,
    build_cluster_environment,
    run_command,
    start_head_node,
)
from tests.execution.backends.test_nodes import start_s3_server
from tests.support import REPOSITORY_ROOT, TINY_SETTINGS, load_test_config, read_results

PAGE_URI = "s3://my-bucket/digits"
OVERRIDES = [*TINY_SETTINGS, "sweep.seeds=1", "train.cpus=1", "tracking=false"]


@pytest.mark.slow
def test_cluster_guide_gives_the_same_study_locally_as_a_job_and_on_s3(cli, monkeypatch, tmp_path_factory):
    for name in ("cfg_core", "workflows"):
        shutil.copytree(REPOSITORY_ROOT / name, name)
    Path(".gitignore").write_text("__pycache__\nreports\ns3\n*.txt\n")  # Ray does not upload ignored files.

    with ExitStack() as stack:
        server_url = urlsplit(stack.enter_context(start_s3_server()))
        output_uri = server_url._replace(netloc=server_url.hostname).geturl()
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", server_url.username)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", server_url.password)
        home_directory = tmp_path_factory.mktemp("home")
        environment = build_cluster_environment(home_directory)
        del environment["RAY_AUTH_TOKEN"]  # The page's first command creates the token.

        def start_head(command):
            assert command == ["ray", "start", "--head"]
            head = stack.enter_context(start_head_node(environment, 2, dashboard=True))
            environment["RAY_API_SERVER_ADDRESS"] = head.url

        def run_ray(command):
            return run_command([BIN_DIRECTORY / "ray", *command[1:]], env=environment)

        def submit_job(command):
            arguments = [argument.replace(PAGE_URI, output_uri) for argument in command]
            return run_ray([*arguments, *OVERRIDES])

        def sample_from_s3(command):
            return cli(*(argument.replace(PAGE_URI, output_uri) for argument in command[1:]))

        handlers = {"ray start": start_head, "ray job": submit_job, "ray": run_ray, "cfg-core sample": sample_from_s3}
        with PageRunner("docs/guides/cluster.md", OVERRIDES, handlers) as page:
            page.run_section("On one machine")
            assert len(read_results("reports/local")) == 3

            page.run_section("Submit a job")
            assert_same_study("reports/digits", "reports/local")

            page.run_section("Use several nodes")
            assert_same_study(output_uri, "reports/local")
            assert Path("samples.png").is_file()

    entrypoint = yaml.safe_load(Path("rayjob.yaml").read_text())["spec"]["entrypoint"]
    assert load_test_config(*shlex.split(entrypoint)[2:]).train.gpus == 1
    cluster = yaml.safe_load(Path("cluster.yaml").read_text())
    assert cluster["head_node_type"] in cluster["available_node_types"]
