"""The cases that time a whole training step of a Transformers model on packed documents."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingCase:
    """The weights are random, which changes no time and needs no download."""

    name: str
    model_type: str
    config: tuple[tuple[str, int], ...]
    """What differs from the model type's default configuration."""
    lengths: tuple[int, ...]
    """Of the documents, which fill one packed row."""
    target: float | None = None
    """The least speed-up over SDPA on the same packed row."""
    summary: str = ""

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


TRAINING_CASES = (
    TrainingCase(
        "train-gpt2",
        "gpt2",
        (("n_layer", 6),),
        (37, 212, 96, 183, 18, 129, 77, 208, 64),
        target=1.15,
        summary="a training step of distilgpt2, dropout on",
    ),
    TrainingCase(
        "train-llama",
        "llama",
        (
            ("vocab_size", 4096),
            ("hidden_size", 256),
            ("intermediate_size", 688),
            ("num_hidden_layers", 2),
            ("num_attention_heads", 4),
            ("num_key_value_heads", 2),
            ("max_position_embeddings", 8192),
        ),
        (74, 824, 192, 2042, 506, 36, 1280, 258, 154, 602, 1110, 128, 380, 606),
        summary="a training step of a Llama with 2 layers of width 256",
    ),
)
