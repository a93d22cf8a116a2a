"""The benchmark's saved results and its tables."""

import re
from dataclasses import replace

import pytest

from benchmarks import report
from benchmarks.results import Run, is_fault, merge
from benchmarks.runner import job
from tests.benchmark.common import H200_BYTES_PER_US, ROOT, catalogue


def invented_run():
    """Every job, with jaxops at its floor, XLA at twice that and torch.compile at three times."""
    kernels = {
        "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT": 1000,
        "gemm_fusion_dot_12": 1000,
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop": 1000,
        "jaxops_attention_keys": 4000,
        "jaxops_fused_backward": 2000,
        "loop_convert_fusion_3": 500,
    }
    records = []
    for each in catalogue():
        record = each.record()
        slowdown = 1 if each.suite == "copy" else {"xla": 2, "torch": 3}.get(each.variant, 1)
        us = slowdown * record.get("floor_bytes", 2**30) / H200_BYTES_PER_US
        if each.method is job.RESIDUALS:
            record["residual_bytes"] = slowdown * 2**24
        elif each.method is job.TRAINING_ACCURACY:
            errors = {"fuse-jnp": {"loss": 3, "gradients": 1}, "xla": {"loss": 2, "gradients": 4}}
            record["errors"] = errors
        elif each.method is job.WALL_TIME:
            record.update(wall_us=10 * us, temporary_bytes=slowdown * 2**20)
        else:
            record.update(kernel_us=us, wall_us=us + 20, kernels=kernels, seconds=slowdown)
            record.update(temporary_bytes=slowdown * 2**20)
        records.append(record)
    return Run({"card": "Invented card", "versions": {"jax": "0"}}, records=records)


def test_each_table_sums_up_its_own_cases():
    lines = report.render(merge([invented_run()])).splitlines()
    assert {
        "| Qwen3 | 2.00 | 1.93 | 50% | 1.00 | 1.00 | 0.50 | 0.25 | 1.50 |",
        "| BERT in Equinox, held out | 2.00 | 1.93 | 50% | - | - | 0.50 | - | - |",
        "| DiT | 3.0 | 4.0 | 2.0 | 0.5 |",
        "| ALiBi, 128 | **126** | 2.0 | - | 1.00 | - | - | 50% |",
        "| bfloat16 | **1.00** | 2.00 | 3.00 | 2.00 |",
        "| Softmax | 40 | 1.00 | **1.00** | 2.00 | 2.00 | 2.00 |",
        "| recurrence, 32 x 2048 x 2560 | 2363 | **2** | 6301 | **2** | 1.00 |",
        "| `2**10` elements | 2 | 2 | 2 |",
        "| max 4 split | 1.00 | 1.00 | 1.00 | 2.00 | 2.00 | 2.00 | 16 | 32 |",
        "| pow int32 forward | 189 | 189 | 378 | 567 |",
    } <= set(lines)
    assert all(line.startswith("|") for line in lines if line)


def test_the_page_has_the_printers_tables_in_their_order():
    def outline(text):
        """Each table's header, and the names of its rows."""
        tables = [table.splitlines() for table in re.findall(r"(?m)(?:^\|.*\n?)+", text)]
        return [(header, [row.split("|")[1] for row in rows]) for header, _, *rows in tables]

    page = (ROOT / "docs/performance.md").read_text()
    assert outline(page) == outline(report.render(merge([invented_run()])))


def test_a_suite_without_a_table_is_printed_in_detail():
    records = [x | {"suite": "new"} for x in merge([invented_run()]) if x["suite"] == "blocks"]
    assert "| rms 4096, bfloat16 step | 315 | 315 | 630 | 945 | 1 | 2 |" in report.render(records)


def test_report_shows_hidden_copies_wrong_results_and_failures():
    run = invented_run()
    slow, wrong, failed = [record for record in run.records if record["variant"] == "jaxops"][:3]
    slow["wall_us"] += 63
    wrong.update(correct=False, error=0.5)
    del failed["kernel_us"], failed["wall_us"]
    failed["failure"] = "the worker died"
    text = report.render(merge([run]))
    assert "- operators: clip scalar, float32 step, jaxops: 63 µs" in text
    assert "- operators: clip per-channel, float32 step, jaxops: error 5.0e-01" in text
    assert "- operators: max 2, float32 step, jaxops: the worker died" in text
    assert "| max 2 | - | 1.00 | 1.00 | - | 2.00 |" in text
    assert sum(map(is_fault, run.records)) == 2


def test_later_runs_replace_earlier_ones_and_keep_their_own_floor():
    first, second = invented_run(), invented_run()
    second.records = second.records[:3]
    second.records[0]["kernel_us"] *= 2
    merged = merge([first, second])
    assert len(merged) == len(first.records)
    floors = [round(record["floor_us"]) for record in merged if record["suite"] == "blocks"]
    assert floors[:2] == [1260, 630]


def test_two_saved_halves_give_the_tables_and_the_chart_again(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    from benchmarks.__main__ import main

    run, halves, chart = (
        invented_run(),
        [tmp_path / "a.json", tmp_path / "b.json"],
        tmp_path / "c.png",
    )
    for path, has_models in zip(halves, (False, True), strict=True):
        records = [x for x in run.records if ("floor_bytes" not in x) == has_models]
        replace(run, records=records).save(path)
    assert main(["--from-json", *map(str, halves), "--chart", str(chart)]) == 0
    assert capsys.readouterr().out.strip().endswith(report.render(merge([run])))
    assert chart.read_bytes().startswith(b"\x89PNG")
