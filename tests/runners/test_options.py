import pytest
from apache_beam.options.pipeline_options import DebugOptions, GoogleCloudOptions, WorkerOptions

from turnmill.config import Config
from turnmill.core.errors import UsageError
from turnmill.pipelines.runners import choose_runner
from turnmill.pipelines.runners.choice import read_options
from turnmill.storage import clients

DATAFLOW = {
    "runner": "DataflowRunner",
    "project": "my-project",
    "region": "us-central1",
    "temp_location": "gs://my-bucket/tmp",
    "dry_run": True,
}


def config(beam=None, path="gs://my-bucket/logs", output="gs://my-bucket/out", **more):
    return Config.model_validate({"sources": [{"path": path}], "output": output, "beam": beam or {}, **more})


@pytest.mark.parametrize("flags", [[], ["--runner=DirectRunner"], ["--runner", "direct"]])
def test_the_default_is_embedded_on_every_core(flags):
    runner = choose_runner(config(), flags)
    assert (runner.is_embedded, runner.is_dry_run, runner.workers.most) == (True, False, 0)


def test_a_flag_overrides_the_block():
    assert choose_runner(config({"direct_num_workers": 3}), []).workers.most == 3
    assert choose_runner(config({"direct_num_workers": 3}), ["--direct_num_workers", "1"]).workers.most == 1
    assert choose_runner(config(DATAFLOW), ["--runner=DirectRunner"]).is_embedded


def test_the_block_takes_switches_lists_and_maps():
    block = {
        "use_public_ips": False,
        "enable_streaming_engine": True,
        "update": False,
        "experiments": ["a", "b"],
        "labels": {"team": "ml"},
        "subnetwork": None,
    }
    _, options, _ = read_options(block, [])
    cloud, workers = options.view_as(GoogleCloudOptions), options.view_as(WorkerOptions)
    assert (workers.use_public_ips, workers.subnetwork) == (False, None)
    assert (cloud.enable_streaming_engine, cloud.update, cloud.labels) == (True, False, ['{"team": "ml"}'])
    assert options.view_as(DebugOptions).experiments == ["a", "b"]


@pytest.mark.parametrize(
    ("block", "flags", "expected"),
    [
        ({}, ["--dry_run"], True),
        ({}, ["--dry-run", "--direct_num_workers=1"], True),
        ({}, ["--dry_run", "True"], True),
        ({"dry_run": True}, [], True),
        ({"dry_run": False}, [], False),
        ({"dry_run": True}, ["--dry_run=false"], False),
    ],
)
def test_a_dry_run_is_asked_for_in_any_usual_way(block, flags, expected):
    assert choose_runner(config(block), flags).is_dry_run is expected


@pytest.mark.parametrize(
    ("block", "flags", "message"),
    [
        ({}, ["--direct_num_worker=2"], "Did you mean --direct_num_workers"),
        ({"regoin": "x"}, [], "Did you mean --region"),
        ({"zzzz": False}, [], "--zzzz is not an option"),
        ({}, ["--region=x", "stray"], "'stray' belongs to no option"),
        ({}, ["--direct_num_workers=two"], "direct_num_workers: invalid int"),
        ({}, ["--direct_num_workers=-1"], "Give 1 or more"),
        ({"direct_running_mode": "multi_threading"}, [], "workers are processes"),
        ({"direct_num_workers": 4}, ["--direct_running_mode=in_memory"], "in_memory with 4 workers"),
        ({"runner": "DaskRunner"}, [], "DaskRunner skips branches"),
        ({"runner": "apache_beam.runners.dask.dask_runner.DaskRunner"}, [], "DaskRunner skips branches"),
        ({"runner": "Flunk"}, [], "There is no runner 'Flunk'"),
        ({"runner": "FlinkRunner"}, ["--paralelism=2"], "Did you mean --parallelism"),
        (DATAFLOW | {"project": None}, [], "needs project. .*--project=my-project$"),
        (DATAFLOW | {"region": None}, [], "needs region. "),
        (DATAFLOW | {"temp_location": None}, [], "needs temp_location. "),
        (DATAFLOW, ["--temp_location=/tmp"], "needs a folder in Cloud Storage"),
        (DATAFLOW, ["--job_name=Not_Valid"], "Invalid job_name"),
        (DATAFLOW, ["--setup_file=missing/setup.py"], "which is not a file"),
    ],
)
def test_a_wrong_option_is_named(block, flags, message):
    with pytest.raises(UsageError, match=message):
        choose_runner(config(block), flags)


def test_a_job_server_gets_options_that_only_it_knows(capsys):
    choose_runner(config({"runner": "FlinkRunner"}), ["--object_reuse", "true"])
    assert "--object_reuse" in capsys.readouterr().err


@pytest.mark.parametrize(
    "local",
    [
        {"path": "/data/logs"},
        {"output": "/data/out"},
        {"episodes": {"tokenizer": "/data/tokenizer"}},
        {"exposure": {"possible": "/data/possible.csv"}},
    ],
)
@pytest.mark.parametrize(
    "block",
    [
        DATAFLOW,
        {"runner": "FlinkRunner", "flink_master": "flink.example:8081", "environment_type": "EXTERNAL"},
        {"runner": "PortableRunner", "job_endpoint": "localhost:8099"},
    ],
)
def test_a_local_path_is_refused_where_workers_are_elsewhere(block, local):
    with pytest.raises(UsageError, match=r"/data/\S+ is on this machine"):
        choose_runner(config(block, **local), [])


@pytest.mark.parametrize(
    "block",
    [
        {"runner": "PrismRunner"},
        {"runner": "FlinkRunner"},
        {"runner": "SparkRunner"},
        {"runner": "PortableRunner", "job_endpoint": "flink.example:8099", "environment_type": "LOOPBACK"},
    ],
)
def test_a_local_path_is_allowed_where_workers_are_here(block):
    assert not choose_runner(config(block, path="/data/logs", output="/data/out"), []).is_embedded


@pytest.mark.parametrize(
    ("given", "extra"),
    [
        (config(), "gcp"),
        (config(path="s3://b/logs", output="/out"), "aws"),
        (config(DATAFLOW, "/a", "/b"), "gcp"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, given, extra):
    monkeypatch.setattr(clients, "has_extra", lambda scheme: False)
    with pytest.raises(UsageError, match=rf"pip install '\.\[{extra}\]'"):
        choose_runner(given, [])


def test_an_unknown_kind_of_url_is_refused():
    with pytest.raises(UsageError, match="Give a local path, gs://"):
        choose_runner(config(path="ftp://host/logs"), [])
