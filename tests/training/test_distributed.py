"""Two processes, over gloo on the loopback interface, compared with a single process."""

import json
import logging
import os
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

from lidarpan import InputError
from lidarpan.inference.evaluation import evaluate_predictor
from lidarpan.inference.predictor import Predictor
from lidarpan.models.encoders.point_net import WeightedLinearBlock
from lidarpan.structures.batch import Batch
from lidarpan.training.distributed import DistributedContext
from lidarpan.training.finetuning import parse_run_settings
from lidarpan.training.loop import TrainingRun
from lidarpan.training.metric_logger import MetricLogger, StepRecord
from lidarpan.training.synced_norm import SyncedNorms, convert_sync_batch_norms, find_batch_norms
from lidarpan.training.trainer import BALANCERS
from lidarpan.training.validation import validate_network
from tests.support import builders, training
from tests.support.training import assert_identical, clone_trainer_state, get_box_only_sample, get_point_only_sample

CPU = torch.device("cpu")
TRAIN_SCRIPT = Path(__file__).parents[2] / "tools" / "train.py"


def run_checks_on_rank(rank, directory, checks):
    distributed.init_process_group("gloo", init_method=f"file://{directory}/rendezvous", rank=rank, world_size=2)
    for check, *arguments in checks:
        check(DistributedContext(rank, 2, 2), *arguments)


def run_in_two_processes(directory, *checks):
    assert training.wait_for_exit_codes(
        *(training.start_process(run_checks_on_rank, rank, directory, checks) for rank in range(2))
    ) == [0, 0]


def get_gradients(trainer):
    return {
        name: parameter.grad for name, parameter in trainer.network.named_parameters() if parameter.grad is not None
    }


def check_balancers_match_gradient_accumulation(dist_context):
    full_sample = builders.get_dataset()[1]
    steps = [
        (replace(full_sample, boxes=full_sample.boxes[:0]), get_box_only_sample(2)),
        (get_box_only_sample(0), get_point_only_sample(2)),
    ]
    for balancer in BALANCERS:
        overrides = f"train.balancer={balancer}", training.STOCHASTIC_HEAD
        distributed_trainer = training.create_trainer(*overrides, dist_context=dist_context)
        single_trainer = training.create_trainer(*overrides)
        for step, samples in enumerate(steps):
            batches = [Batch.from_samples([sample]) for sample in samples]
            distributed_trainer.step(step, batches[dist_context.rank])
            single_trainer.step(step, *batches)
            torch.testing.assert_close(get_gradients(distributed_trainer), get_gradients(single_trainer))
        torch.testing.assert_close(distributed_trainer.balancer.get_weights(), single_trainer.balancer.get_weights())
        assert_identical(*dist_context.all_gather_object(clone_trainer_state(distributed_trainer)))


def check_synced_norms_match_single_batch_gradients(dist_context):
    """Each process has the labels of one task only, so the decoder's norms get a gradient from just one."""
    samples = get_box_only_sample(0), get_point_only_sample(2)
    for balancer in ("fixed", "mgda"):
        overrides = f"train={{balancer: {balancer}, sync_norms: true}}", "model.refinement=null"
        distributed_trainer = training.create_trainer(*overrides, dist_context=dist_context)
        single_trainer = training.create_trainer(*overrides)
        for norm in find_batch_norms(distributed_trainer.network.heads, single_trainer.network.heads):
            norm.eval()  # a head's norms are not synced where a process skips it
        distributed_trainer.step(0, Batch.from_samples([samples[dist_context.rank]]))
        single_trainer.step(0, Batch.from_samples(samples))
        torch.testing.assert_close(
            get_gradients(distributed_trainer), get_gradients(single_trainer), rtol=1e-3, atol=1e-4
        )
        for actual, expected in zip(
            find_batch_norms(distributed_trainer.network), find_batch_norms(single_trainer.network), strict=True
        ):
            torch.testing.assert_close(
                (actual.running_mean, actual.running_var), (expected.running_mean, expected.running_var)
            )


def check_synced_norms_cover_point_layers_and_exchange(dist_context):
    samples = get_box_only_sample(0), get_point_only_sample(2)
    encoder = "model.encoder={type: vfe, widths: [4, 4]}"
    exchange = "model.exchange={type: cross_task, layers: 1, heads: 1, head_width: 4, centres: 8}"
    overrides = "train={balancer: fixed, sync_norms: true}", "model.refinement=null", encoder, exchange
    distributed_trainer = training.create_trainer(*overrides, dist_context=dist_context)
    single_trainer = training.create_trainer(*overrides)
    distributed_trainer.step(0, Batch.from_samples([samples[dist_context.rank]]))
    single_trainer.step(0, Batch.from_samples(samples))
    for part in ("encoder", "exchange"):
        actual_buffers, expected_buffers = (
            dict(getattr(trainer.network, part).named_buffers()) for trainer in (distributed_trainer, single_trainer)
        )
        statistic_names = [name for name in actual_buffers if "running" in name]
        assert statistic_names
        torch.testing.assert_close(
            [actual_buffers[name] for name in statistic_names], [expected_buffers[name] for name in statistic_names]
        )

    torch.manual_seed(0)
    x = torch.randn(9, 3) + 5
    counts = torch.arange(9.0)
    output_gradient = torch.randn(9, 2)
    block = WeightedLinearBlock(3, 2)
    expected = torch.autograd.grad((block(x, counts) * output_gradient).sum(), list(block.parameters()))
    local_slice = slice(4, None) if dist_context.rank else slice(4)
    synced_norms = SyncedNorms(convert_sync_batch_norms(block), dist_context, CPU)
    with synced_norms.synchronize_layers([block.norm]):
        loss = (block(x[local_slice], counts[local_slice]) * output_gradient[local_slice]).sum()
    actual = torch.autograd.grad(loss + synced_norms.dependency_token, list(block.parameters()))
    torch.testing.assert_close(
        [dist_context.all_reduce_sum(gradient.contiguous()) for gradient in actual], list(expected), atol=1e-4, rtol=0
    )


def check_synced_norms_accept_any_row_count(dist_context):
    for split_index in (0, 1, 4):
        torch.manual_seed(0)
        x = torch.randn(9, 3, 2).add_(50).requires_grad_()
        output_gradient = torch.randn(9, 3, 2)
        norm = nn.Sequential(nn.BatchNorm1d(3))
        (expected,) = torch.autograd.grad((norm(x) * output_gradient).sum(), x)
        local_slice = slice(split_index, None) if dist_context.rank else slice(split_index)
        synced_norms = SyncedNorms(convert_sync_batch_norms(norm), dist_context, CPU)
        with synced_norms.synchronize_layers([norm[0]]):
            loss = (norm(x[local_slice]) * output_gradient[local_slice]).sum()
        torch.testing.assert_close(
            torch.autograd.grad(loss + synced_norms.dependency_token, x)[0][local_slice],
            expected[local_slice],
            atol=1e-3,
            rtol=0,
        )
    trainer = training.create_trainer("train.sync_norms=true", dist_context=dist_context)
    batch = builders.build_batch(0)
    single_point_batch = Batch.from_samples(
        [builders.get_dataset()[0].select_points(batch.points[:, :2].norm(dim=1).argsort()[50:51].numpy())]
    )
    assert not trainer.step(0, single_point_batch if dist_context.rank else batch)["skipped"]


def check_non_finite_step_is_skipped_on_all_ranks(dist_context):
    trainer = training.create_trainer(dist_context=dist_context)
    batch = builders.build_batch(0)
    metric_logger = MetricLogger(dist_context)
    messages = []
    trainer.step(0, batch)
    before = clone_trainer_state(trainer)
    batch.points[:, 3] = torch.nan if dist_context.rank else 0
    logging.getLogger("lidarpan.training.metric_logger").addFilter(lambda record: messages.append(record.getMessage()))
    metric_logger.add_record(StepRecord(2, trainer.step(1, batch), [f"frame-{dist_context.rank}"], {}))
    metric_logger.flush_pending()
    assert_identical(clone_trainer_state(trainer), before)
    assert messages == ["Skipped step 2: detection/heat is nan on frame-1."] * dist_context.is_main_process


def check_validation_matches_single_process(dist_context, directory, sources, expected_key):
    """Use the starter model with the dataset's class names, which the official scorers require."""
    data = {"sources": sources, "simulator": {"beams": 16, "columns": 256}}
    training_run = TrainingRun(
        parse_run_settings({"data": data, "train": {"init": "starter", "device": "cpu"}}, "test"), directory / "none"
    )
    network = training_run.trainer.network
    dataset = training_run.validation_dataset
    frame_indices = [0, 1, 2]
    actual = validate_network(network, CPU, dataset, frame_indices, dist_context)
    if dist_context.is_main_process:
        assert actual == evaluate_predictor(Predictor(network, CPU), dataset, frame_indices).compute()
        assert any(name.startswith(expected_key) and value > 0 for name, value in actual.items())


def check_stop_on_one_rank_resumes_exactly(dist_context, directory):
    training.create_run(directory / "uninterrupted", "train.steps=4", dist_context=dist_context).train()
    first_run = training.create_run(directory / "resumed", "train.steps=4", dist_context=dist_context)
    first_run.train(lambda step, loss: dist_context.is_main_process or step < 2)
    assert first_run.train_state.step == 2
    training.create_run(directory / "resumed", "train.steps=4", dist_context=dist_context, resume=True).train()
    assert_identical(
        training.load_last_weights(directory / "resumed"), training.load_last_weights(directory / "uninterrupted")
    )


def check_exit_of_one_rank_stops_the_other(dist_context, directory):
    training_run = training.create_run(directory / "failing", dist_context=dist_context)
    if dist_context.is_main_process:
        with pytest.raises(InputError, match="another process of this run has ended"):
            training_run.train()
    else:
        training_run.train(lambda step, loss: step < 2 or os._exit(0))


def test_two_processes_match_single_process(tmp_path):
    """All checks share one launch, which takes longer than any of them."""
    run_in_two_processes(
        tmp_path,
        [check_balancers_match_gradient_accumulation],
        [check_synced_norms_match_single_batch_gradients],
        [check_synced_norms_cover_point_layers_and_exchange],
        [check_synced_norms_accept_any_row_count],
        [check_non_finite_step_is_skipped_on_all_ranks],
        [check_validation_matches_single_process, tmp_path, [], "detection/mAP"],
        [check_stop_on_one_rank_resumes_exactly, tmp_path],
        [check_exit_of_one_rank_stops_the_other, tmp_path],
    )
    with pytest.raises(InputError, match="started with 2 frames per step, and now has 1"):
        training.create_run(tmp_path / "uninterrupted", "train.steps=4", resume=True)
    assert training.create_run(
        tmp_path / "uninterrupted", "train.steps=4", "train.accumulate=2", resume=True
    ).is_finished


@pytest.mark.slow
def test_distributed_official_scores_match_single_process(tmp_path, real_data):
    nuscenes = {"path": str(real_data / "nuscenes"), "train_scenes": ["scene-0523"], "val_scenes": ["scene-0916"]}
    sources = {"kitti/": str(real_data / "kitti"), "nuscenes/": nuscenes}
    run_in_two_processes(
        tmp_path,
        *([check_validation_matches_single_process, tmp_path, [source], key] for key, source in sources.items()),
    )


def launch_training(launcher, directory, *arguments):
    """Run `tools/train.py` in two processes with `launcher`, and return their exit codes and output."""
    training.write_config(directory / "micro.yaml", "train.steps=3")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    command = [TRAIN_SCRIPT, "micro.yaml", *arguments]
    rank_environments = [{}]
    if launcher == "devices":
        command += ["--devices", "2"]
    elif launcher == "torchrun":
        options = "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port
        command = ["-m", "torch.distributed.run", *options, *command]
    else:
        job = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "STEP_NUM_TASKS": "2", "NODEID": "0", "NODELIST": "127.0.0.1"}
        rank_environments = [
            {f"SLURM_{key}": value for key, value in (job | {"PROCID": rank, "LOCALID": rank}).items()} for rank in "01"
        ]
    base_environment = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_PORT": port}
    options = {"cwd": directory, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    child_processes = [
        subprocess.Popen([sys.executable, *command], env=base_environment | extra, **options)
        for extra in rank_environments
    ]
    output = "".join(process.communicate(timeout=600)[0] for process in child_processes)
    return {process.returncode for process in child_processes}, output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["devices", "torchrun", "srun"])
def test_each_launcher_matches_single_process(tmp_path, launcher):
    codes, output = launch_training(launcher, tmp_path)
    assert codes == {0} and output.count("3 steps of 2 on 2 cpu processes") == output.count("Done.") == 1, output
    assert json.loads((tmp_path / "runs" / "micro" / "starts.jsonl").read_text())["processes"] == 2
    training.create_run(tmp_path / "alone", "train.steps=3", "train.accumulate=2").train()
    actual, expected = (training.load_last_weights(tmp_path / name) for name in ("runs/micro", "alone"))
    parameter_names = [name for name in expected if name.endswith(("weight", "bias"))]
    torch.testing.assert_close(
        [actual[name] for name in parameter_names], [expected[name] for name in parameter_names], atol=1e-3, rtol=0
    )


@pytest.mark.slow
def test_input_error_is_reported_once(tmp_path):
    codes, output = launch_training("devices", tmp_path, "--data", "nowhere")
    assert codes == {1} and output.count("Error:") == 1 and "Traceback" not in output, output
