"""Builders of tiny diffusers models and pipelines with random weights. All but Sana generate 8×8 images."""

import diffusers
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support import build_two_class_images

VOCABULARY = ["<pad>", "<unk>", "digit", *map(str, range(10)), "<end>"]
END_TOKEN_ID = VOCABULARY.index("<end>")
CLIP_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
CLIP_TEXT_CONFIG = CLIP_SIZES | {"vocab_size": len(VOCABULARY), "bos_token_id": 1, "eos_token_id": END_TOKEN_ID}
CLIP_VISION_CONFIG = CLIP_SIZES | {"image_size": 8, "patch_size": 4}
TRANSFORMER_SIZES = {"num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1}


def save_real_images():
    """Write 40 unlabelled RGB images of 8×8 pixels to real.npz."""
    images, _ = build_two_class_images(40)
    np.savez("real.npz", images[..., None].repeat(3, -1))


def build_tokenizer():
    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(token_ids, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", END_TOKEN_ID)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", model_max_length=8)


def build_clip_encoder(has_projection=False):
    model_class = transformers.CLIPTextModelWithProjection if has_projection else transformers.CLIPTextModel
    return model_class(transformers.CLIPTextConfig(**CLIP_TEXT_CONFIG, projection_dim=8))


def build_t5_encoder(width=8):
    config = transformers.T5Config(vocab_size=len(VOCABULARY), d_model=width, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def build_vae(**config_overrides):
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2, sample_size=8, **config_overrides)


def build_pixel_unet(**config_overrides):
    """Return a seeded pixel-space U-Net in evaluation mode, for ten classes and a null label."""
    config = {
        "num_class_embeds": 11,
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "down_block_types": ["DownBlock2D"],
        "up_block_types": ["UpBlock2D"],
        "block_out_channels": [8],
    }
    torch.manual_seed(0)
    return diffusers.UNet2DModel(sample_size=8, in_channels=1, out_channels=1, **config | config_overrides).eval()


def build_text_unet(**config_overrides):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=["CrossAttnDownBlock2D"],
        mid_block_type=None,
        up_block_types=["CrossAttnUpBlock2D"],
        block_out_channels=[8],
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        **config_overrides,
    )


def build_dit(classes=1000):
    transformer = diffusers.DiTTransformer2DModel(
        **TRANSFORMER_SIZES, out_channels=8, sample_size=8, num_embeds_ada_norm=classes
    )
    return diffusers.DiTPipeline(transformer=transformer, vae=build_vae(), scheduler=diffusers.DDIMScheduler())


def build_sd():
    return diffusers.StableDiffusionPipeline(
        vae=build_vae(),
        text_encoder=build_clip_encoder(),
        tokenizer=build_tokenizer(),
        unet=build_text_unet(cross_attention_dim=8),
        scheduler=diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_sdxl():
    return diffusers.StableDiffusionXLPipeline(
        unet=build_text_unet(
            cross_attention_dim=16,
            projection_class_embeddings_input_dim=20,
            addition_embed_type="text_time",
            addition_time_embed_dim=2,
        ),
        vae=build_vae(),
        text_encoder=build_clip_encoder(),
        text_encoder_2=build_clip_encoder(has_projection=True),
        tokenizer=build_tokenizer(),
        tokenizer_2=build_tokenizer(),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(),
    )


def build_sd3():
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            **TRANSFORMER_SIZES | {"num_layers": 2},
            sample_size=8,
            in_channels=4,
            out_channels=4,
            pos_embed_max_size=8,
            joint_attention_dim=16,
            caption_projection_dim=8,
            pooled_projection_dim=16,
        ),
        text_encoder=build_clip_encoder(has_projection=True),
        tokenizer=build_tokenizer(),
        text_encoder_2=build_clip_encoder(has_projection=True),
        tokenizer_2=build_tokenizer(),
        text_encoder_3=build_t5_encoder(width=16),
        tokenizer_3=build_tokenizer(),
        vae=build_vae(shift_factor=0.1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def build_flux(is_distilled=True):
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            **TRANSFORMER_SIZES,
            in_channels=16,
            guidance_embeds=is_distilled,
            joint_attention_dim=8,
            pooled_projection_dim=8,
            axes_dims_rope=[2, 2, 4],
            num_single_layers=1,
        ),
        vae=build_vae(shift_factor=0.1),
        text_encoder=build_clip_encoder(),
        tokenizer=build_tokenizer(),
        text_encoder_2=build_t5_encoder(),
        tokenizer_2=build_tokenizer(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
    )


def build_pixart():
    return diffusers.PixArtAlphaPipeline(
        transformer=diffusers.PixArtTransformer2DModel(
            **TRANSFORMER_SIZES,
            sample_size=8,
            cross_attention_dim=8,
            caption_channels=8,
            use_additional_conditions=False,
        ),
        tokenizer=build_tokenizer(),
        text_encoder=build_t5_encoder(),
        vae=build_vae(),
        scheduler=diffusers.DDIMScheduler(),
    )


def build_sana():
    return diffusers.SanaPipeline(
        transformer=diffusers.SanaTransformer2DModel(
            **TRANSFORMER_SIZES,
            in_channels=4,
            out_channels=4,
            sample_size=32,
            caption_channels=8,
            num_cross_attention_heads=1,
            cross_attention_head_dim=8,
            cross_attention_dim=8,
        ),
        vae=diffusers.AutoencoderDC(
            latent_channels=4,
            encoder_block_out_channels=[8],
            decoder_block_out_channels=[8],
            encoder_layers_per_block=[1],
            decoder_layers_per_block=[1],
        ),
        tokenizer=build_tokenizer(),
        text_encoder=build_t5_encoder(),
        scheduler=diffusers.DDIMScheduler(),
    )


PIPELINE_BUILDERS = {
    "dit": build_dit,
    "sd": build_sd,
    "sdxl": build_sdxl,
    "sd3": build_sd3,
    "flux": build_flux,
    "pixart": build_pixart,
    "sana": build_sana,
}


def save_pipeline(build_pipeline, directory="model", scheduler=None):
    """Build a pipeline with seed 0, replace its scheduler if one is passed, save it to `directory` and return it."""
    torch.manual_seed(0)
    pipeline = build_pipeline()
    if scheduler is not None:
        pipeline.scheduler = scheduler
    pipeline.save_pretrained(directory)
    return pipeline
