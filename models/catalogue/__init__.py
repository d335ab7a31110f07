"""The benchmark architectures by name. Each of the modules beside this one holds those of a task, and needs PyTorch.

The sweep's transformers keep their published widths and are cut to a few layers: the rest would repeat the same
launches, and only lengthen exporting and compiling.
"""

ZOO = (
    *("resnet50", "mobilenet_v2", "bert", "vit_b_16", "gpt2"),
    *("sd_unet", "esrgan", "lstm", "densenet121", "dinov2", "modernbert", "qwen_prefill"),
)

# For each task, its architectures and their batch sizes
SWEEP = {
    "classification": {
        "convnext": 16,
        "efficientnet": 32,
        "regnet": 32,
        "shufflenet": 32,
        "resnext": 16,
        "googlenet": 16,
        "swin": 16,
        "maxvit": 8,
        "mobilevit": 16,
        "mlp_mixer": 32,
        "poolformer": 16,
        "eva02": 8,
        "beit": 32,
    },
    "detection": {"ssd": 8, "retinanet": 2, "fcos": 2, "detr": 2, "deformable_detr": 1, "yolos": 2},
    "segmentation": {"deeplab": 2, "lraspp": 4, "segformer": 2, "upernet": 1, "sam": 1, "depth_anything": 2},
    "video": {"r2plus1d": 2, "r3d": 2, "videomae": 2, "timesformer": 2, "swin3d": 1},
    "speech": {"wav2vec2": 4, "wavlm": 4, "whisper": 4, "conformer": 8, "wav2letter": 8, "conv_tasnet": 2},
    "audio_generation": {"hifigan": 1, "univnet": 1, "dac": 1, "musicgen": 2},
    "super_resolution": {"swin2sr": 1, "latent_upscaler": 1, "edsr": 1},
    "image_generation": {"vae_decoder": 1, "dit": 8, "sd3": 2},
    "recommendation": {"dlrm": 8192, "dcn": 8192, "deepfm": 4096, "bert4rec": 256},
    "text": {"t5": 8, "deberta": 8, "clip_text": 64, "gemma2": 1},
}

MODULES = dict.fromkeys(ZOO, "zoo") | {name: task for task, names in SWEEP.items() for name in names}
