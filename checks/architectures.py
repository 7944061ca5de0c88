"""PyTorch modules of common architectures, with random weights and inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass
class Architecture:
    build: Callable[[], nn.Module]
    #: Makes inputs for a batch of some size.
    inputs: Callable[[int], tuple[Tensor, ...]]


class BiLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 12)
        self.lstm = nn.LSTM(12, 16, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(32, 8, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, words: Tensor) -> Tensor:
        return self.head(self.gru(self.lstm(self.embedding(words))[0])[0])


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def block(given: int, made: int, norm: nn.Module) -> nn.Module:
            return nn.Sequential(nn.Conv2d(given, made, 3, padding=1), norm, nn.ReLU(inplace=True))

        self.down = nn.ModuleList(
            [block(3, 8, nn.BatchNorm2d(8)), block(8, 16, nn.GroupNorm(4, 16))]
        )
        self.middle = block(16, 32, nn.InstanceNorm2d(32, affine=True))
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(32, 16, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([block(32, 16, nn.BatchNorm2d(16)), block(24, 8, nn.Identity())])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.down:
            skips.append(down(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([skips.pop(), grow(x)], 1))
        return self.head(x)


class FirstOutput(nn.Module):
    """A model of `transformers`, which takes its inputs by these names."""

    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def vision(name: str, size: int = 64, **options: object) -> Architecture:
    def build() -> nn.Module:
        import torchvision

        return getattr(torchvision.models, name)(num_classes=10, **options)

    return Architecture(build, images(size))


def transformer(
    name: str, inputs: Callable[[int], tuple[Tensor, ...]], *names: str, **options: object
) -> Architecture:
    def build() -> nn.Module:
        import transformers

        kind = getattr(transformers, name)
        return FirstOutput(
            kind(kind.config_class(use_cache=False, **options)), names or ("input_ids",)
        )

    return Architecture(build, inputs)


def images(size: int) -> Callable[[int], tuple[Tensor, ...]]:
    return lambda batch: (torch.randn(batch, 3, size, size),)


def words(*lengths: int) -> Callable[[int], tuple[Tensor, ...]]:
    return lambda batch: tuple(torch.randint(1, 50, (batch, length)) for length in lengths)


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
MIXTURES: dict[str, tuple[str, dict[str, int]]] = {
    "mixtral": ("MixtralForCausalLM", {}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        {"num_experts": 12, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    ),
}
ALL = {
    "bilstm": Architecture(BiLstm, words(7)),
    "unet": Architecture(UNet, images(16)),
    "resnet18": vision("resnet18"),
    "mobilenet_v3": vision("mobilenet_v3_small"),
    "vit": transformer(
        "ViTForImageClassification",
        images(32),
        "pixel_values",
        image_size=32,
        patch_size=8,
        **SMALL,
    ),
    "gpt2": transformer(
        "GPT2LMHeadModel",
        words(9),
        vocab_size=50,
        n_embd=32,
        n_layer=2,
        n_head=4,
        bos_token_id=0,
        eos_token_id=0,
    ),
    "convnext": vision("convnext_tiny", 32),
    "shufflenet": vision("shufflenet_v2_x0_5"),
    "swin": vision("swin_t", 32),
    "llama": transformer(
        "LlamaForCausalLM", words(9), vocab_size=50, num_key_value_heads=2, **SMALL
    ),
    **{
        f"{name}_{experts}": transformer(
            model,
            words(9),
            vocab_size=50,
            num_key_value_heads=2,
            experts_implementation=f"{experts}_mm",
            **SMALL,
            **options,
        )
        for name, (model, options) in MIXTURES.items()
        for experts in ["grouped", "batched"]
    },
    "mamba": transformer(
        "MambaForCausalLM", words(9), vocab_size=50, hidden_size=32, num_hidden_layers=2
    ),
    "t5": transformer(
        "T5Model",
        words(9, 5),
        "input_ids",
        "decoder_input_ids",
        vocab_size=50,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
    ),
    "wav2vec2": transformer(
        "Wav2Vec2Model",
        lambda batch: (torch.randn(batch, 4000),),
        "input_values",
        conv_dim=[8] * 7,
        **SMALL,
    ),
    "deberta": transformer(
        "DebertaV2Model",
        words(9),
        vocab_size=50,
        relative_attention=True,
        pos_att_type=["c2p", "p2c"],
        position_buckets=4,
        **SMALL,
    ),
}


def randomised(architecture: Architecture) -> nn.Module:
    """In evaluation mode, with no two weights alike, and with statistics that fit its inputs."""
    torch.manual_seed(0)
    module = architecture.build()
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        for norm in (part for part in module.modules() if isinstance(part, nn.BatchNorm2d)):
            norm.momentum = 1.0
        module(*architecture.inputs(8))
    return module.eval()
