"""Feature spaces, compared with the libraries that define them."""

import numpy as np
import pytest
import torch
from PIL import Image

from cfg_core.cli.score import score_samples
from cfg_core.evaluation.features import extract_features
from cfg_core.registry import FEATURES
from cfg_core.utils.matmul import use_matmul_precision
from tests.support import TINY_SETTINGS, require_hub_model


def generate_smooth_images(count, seed, side=32):
    """Return uint8 images (count, 3, side, side). A larger `seed` gives darker images."""
    coarse = torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(seed)) ** (1 + seed)
    return (255 * torch.nn.functional.interpolate(coarse, side, mode="bilinear")).byte()


@pytest.mark.slow
def test_dinov2_features_match_transformers_on_pillow_resized_images():
    import transformers

    name = require_hub_model("facebook/dinov2-small")
    images = generate_smooth_images(2, 0)
    extractor = FEATURES.build({"name": "dinov2", "weights": name}).build_extractor(None, torch.device("cpu"))
    resized = [Image.fromarray(image.permute(1, 2, 0).numpy()).resize((224, 224), Image.BICUBIC) for image in images]
    pixels = (np.stack(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(torch.tensor(pixels).permute(0, 3, 1, 2).float())
    actual, _ = extract_features(extractor, images, 1, torch.device("cpu"))
    torch.testing.assert_close(actual, expected.pooler_output, atol=1e-3, rtol=0)


def test_features_on_cuda_are_extracted_without_tf32():
    def get_precisions():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    class CpuBatch(torch.Tensor):
        def to(self, device):
            return self

    recorded_precisions = []

    def record_precisions(batch):
        recorded_precisions.append(get_precisions())
        return batch, None

    with use_matmul_precision("high"):
        extract_features(record_precisions, torch.zeros(2, 3).as_subclass(CpuBatch), 1, torch.device("cuda"))
        assert get_precisions() == ("tf32", "tf32")
    assert recorded_precisions == [("ieee", "ieee")]


@pytest.mark.parametrize("space", ["{name: inception, weights: missing.pth}", "{name: dinov2, weights: ./}"])
def test_unavailable_weights_are_rejected_before_training(space, cli, tmp_path):
    assert "score.features" in cli("sweep", *TINY_SETTINGS, f"score.features=[classifier, {space}]", status=2)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.inception
def test_inception_fid_matches_torch_fidelity_on_seeded_weights(monkeypatch):
    import torch_fidelity
    from torch_fidelity import feature_extractor_inceptionv3 as inception_module

    torch.manual_seed(0)
    with monkeypatch.context() as patch:  # The network's constructor always loads weights.
        patch.setattr(inception_module, "load_state_dict_from_url", lambda *arguments, **options: {})
        patch.setattr(inception_module.FeatureExtractorInceptionV3, "load_state_dict", lambda *arguments: None)
        network = inception_module.FeatureExtractorInceptionV3("inception", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), "seeded.pth")

    real = generate_smooth_images(40, seed=0)
    fake = generate_smooth_images(40, seed=1)
    np.save("real.npy", real)
    np.save("fake.npy", fake)

    class ImageDataset(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index]

    expected = torch_fidelity.calculate_metrics(
        input1=ImageDataset(fake),
        input2=ImageDataset(real),
        fid=True,
        isc=True,
        isc_splits=1,
        cuda=False,
        cache=False,
        verbose=False,
        save_cpu_ram=True,
        feature_extractor_weights_path="seeded.pth",
    )
    actual = score_samples("real.npy", "fake.npy", ["score.features={name: inception, weights: seeded.pth}"])[
        "inception"
    ]
    print(actual["fid"], expected["frechet_inception_distance"])
    assert expected["frechet_inception_distance"] > 1
    assert actual["fid"] == pytest.approx(expected["frechet_inception_distance"], rel=1e-3)
    assert actual["inception_score"] == pytest.approx(expected["inception_score_mean"], rel=1e-3)
