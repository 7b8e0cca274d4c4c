"""Prompts, and the alignment of images with them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cfg_core.evaluation.evaluators.alignment import DEFAULT_ALIGNMENT_MODEL, AlignmentModel
from tests.models.external.factories import load_real_digits, sample_digits, write_sampler
from tests.support import (
    assert_report_fits,
    build_test_plan,
    get_stored_mtimes,
    open_report_in_browser,
    read_results,
    read_verdict,
    require_hub_model,
)

PROMPTS = [f"<b>the</b> digit {label}" for label in range(10)]
OVERRIDES = ["sample.count=20", "sample.w=[1,2,3]", "score.features=raw", "score.allow_copying=true", "out=out"]


def compute_expected_alignment(source, images, prompts, padding):
    """Compute each image's alignment with transformers alone."""
    import transformers

    model = transformers.AutoModel.from_pretrained(source)
    inputs = transformers.AutoProcessor.from_pretrained(source)(
        text=prompts,
        images=[Image.fromarray(image).convert("RGB") for image in images],
        return_tensors="pt",
        return_token_type_ids=False,
        padding=padding,
    )
    with torch.no_grad():
        outputs = model(**inputs)
    return 100 * (outputs.image_embeds * outputs.text_embeds).sum(1)


def write_prompt_file(newline="\n", prefix=""):
    """Write PROMPTS with a blank line among them, and return the override that selects the file."""
    lines = [*PROMPTS[:5], " ", *PROMPTS[5:], ""]
    Path("prompts.txt").write_bytes((prefix + newline.join(lines)).encode())
    return "data.prompts=prompts.txt"


@pytest.mark.slow
def test_siglip_matches_transformers_and_prefers_matching_caption():
    from sklearn.datasets import load_sample_images

    images = load_sample_images().images
    batch = torch.tensor(np.stack(images)).permute(0, 3, 1, 2)
    captions = ["a photo of a Chinese pagoda.", "a photo of an orange flower."]
    compute_alignment = AlignmentModel(source=require_hub_model(DEFAULT_ALIGNMENT_MODEL), weights="").load(
        torch.device("cpu")
    )

    matching = compute_alignment(batch, captions)
    assert (matching > compute_alignment(batch, captions[::-1]) + 5).all()
    expected = compute_expected_alignment(DEFAULT_ALIGNMENT_MODEL, images, captions, padding="max_length")
    torch.testing.assert_close(matching, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_alignment_is_trade_off_axis_and_report_lists_prompts(cli, clip_directory):
    np.savez("real.npz", load_real_digits()[0])
    alignment = f"score.alignment={clip_directory}"
    output = cli("evaluate", "data.source=real.npz", write_sampler(), write_prompt_file(), alignment, *OVERRIDES)
    table = read_results("out")
    assert f"alignment {read_verdict('out')['best']['alignment']:.2f} (" in output
    assert "fid_at_alignment" in read_verdict("out")["frontiers"][0]
    assert ((table.alignment_low < table.alignment) & (table.alignment < table.alignment_high)).all()

    with open_report_in_browser("out/report.html") as (page, page_errors):
        assert page.locator("#prompts li").all_inner_texts() == PROMPTS
        assert page.locator("#trade-off-0 .xtitle").text_content() == "Alignment"
        assert page_errors == []
    assert_report_fits("out/report.html")

    assert "--prompt PROMPT" in output
    cli("sample", "out", "--prompt", "digit 4", "--count", "1")

    # Line endings and a byte order mark do not change the keys, and other prompts do.
    cells = get_stored_mtimes("out", "cells")
    write_prompt_file(newline="\r\n", prefix="\ufeff")
    cli("evaluate", "out")
    assert get_stored_mtimes("out", "cells") == cells
    Path("prompts.txt").write_text("digit 1")
    cli("evaluate", "out", "score.confirm=false")
    assert len(get_stored_mtimes("out", "cells")) == len(cells) + 3


def test_sample_files_are_paired_with_prompts_in_order(cli, clip_directory):
    for w in (1, 2):
        np.savez(f"cfg{w}.npz", sample_digits(w, 20)[0])
    overrides = [write_prompt_file(), f"score.alignment={clip_directory}", "score.judge_steps=150", *OVERRIDES]
    cli("evaluate", "digits", "model.samples=cfg{w}.npz", *overrides)

    expected = compute_expected_alignment(clip_directory, np.load("cfg2.npz")["arr_0"], PROMPTS * 2, padding=True)
    assert read_results("out").alignment[1] == pytest.approx(expected.mean().item(), abs=1e-3)
    assert read_results("out").accuracy.count() == 0


@pytest.mark.slow
def test_caption_column_supplies_prompts_without_text_encoder(cli, clip_directory):
    all_images, all_labels = load_real_digits()
    images = all_images[:60]
    captions = [f"digit {label}" for label in all_labels[:60]]
    Path("captioned").mkdir()
    lines = ["file_name,caption"]
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        Image.fromarray(image).save(f"captioned/{index}.png")
        lines.append(f"{index}.png,{caption}")
    Path("captioned/metadata.csv").write_text("\n".join(lines))

    alignment = f"score.alignment={clip_directory}"
    overrides = ["data.source=captioned", "data.text_encoder=absent", write_sampler(), alignment, *OVERRIDES]
    assert set(build_test_plan(*overrides).evaluation_spec.prompts) <= {f"digit {label}" for label in range(10)}
    cli("evaluate", *overrides)
    assert read_results("out").alignment.notna().all()

    shutil.copytree("captioned", "cfg2")
    cli("evaluate", "data.source=captioned", "model.samples=cfg{w}", alignment, "score.features=raw")
    expected = compute_expected_alignment(clip_directory, images, captions, padding=True).mean().item()
    assert read_results("reports/captioned").alignment.tolist() == [pytest.approx(expected, abs=1e-3)]


def test_clip_score_column_of_table_is_read_as_alignment(cli):
    Path("table.csv").write_text("cfg_scale,FID-30K,CLIP score\n1.5,14,24\n2,11,26\n3,12,27.5\n5,16,28.4\n")
    output = cli("report", "table.csv")
    assert "w=2: FID 11.0" in output
    assert "alignment 26.00" in output


@pytest.mark.parametrize(
    ("overrides", "expected_terms"),
    [
        (["data.prompts=absent.txt"], ["data.prompts", "absent.txt"]),
        (["data.prompts=empty.txt"], ["data.prompts", "empty.txt"]),
        (["data.prompts=prompts.txt", "score.min_accuracy=0.9"], ["score.min_accuracy=0.9", "data.prompts"]),
        (["score.alignment=any"], ["score.alignment=any", "data.prompts"]),
        (["data.prompts=prompts.txt", "model.sampler=null"], ["data.prompts"]),
    ],
)
def test_invalid_prompt_config_is_rejected(cli, overrides, expected_terms):
    write_prompt_file()
    Path("empty.txt").write_text("\n")
    output = cli("evaluate", "digits", write_sampler(), *OVERRIDES, *overrides, status=2)
    for term in expected_terms:
        assert term in output
