"""Comparisons of a model on maskwise with its eager twin, for the tests and the sweep."""

import torch

from tiny_models import random_tokens

LENGTH = 14
DOCUMENTS = (5, 1, 8)  # Some are longer than the tiny models' windows and chunks.
# Two float32 models that sum in different orders agree to about 1e-6 of their largest value. One
# key seen wrongly moves these models' outputs by 1e-2 or more.
TOLERANCE = 1e-4


def assert_close(ours, theirs, tolerance=TOLERANCE):
    bound = tolerance * float(theirs.detach().abs().max())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=bound)


def padding_mask(length=LENGTH):
    """A full row, one padded on the right and one padded on the left."""
    mask = torch.ones(3, length, dtype=torch.int64)
    mask[1, -5:] = mask[2, :4] = 0
    return mask


def padded_inputs(model):
    """Returns the model's arguments, and where its outputs mean something."""
    mask = padding_mask()
    inputs = {"input_ids": random_tokens(3, LENGTH), "attention_mask": mask}
    if not model.config.is_encoder_decoder:
        return inputs, mask.bool()
    return {**inputs, "decoder_input_ids": random_tokens(3, 6, seed=1)}, slice(None)


def shared_inputs():
    """Two prompts in no order, with a prefix inside one, a repeat, a hole and padding at both ends.

    There are more distinct tokens than the tiny models have positions.
    """
    ids, mask = random_tokens(8, 24), torch.ones(8, 24, dtype=torch.int64)
    for row, source, length in ((2, 0, 9), (4, 2, 14), (3, 1, 11), (5, 1, 24), (7, 6, 12)):
        ids[row, :length] = ids[source, :length]
    ids[7] = ids[7].roll(2)
    mask[2, -5:] = mask[4, -2:] = mask[6, -1] = mask[7, :2] = mask[7, -3:] = mask[3, 13:15] = 0
    mask[1::2, :1] = 0
    return {"input_ids": ids.masked_fill(mask == 0, 1), "attention_mask": mask}


def packed_positions(lengths=DOCUMENTS, first=0):
    return torch.cat([torch.arange(length) for length in lengths])[None] + first


def offsets(lengths=DOCUMENTS):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def gradients(model, output):
    """Of a fixed random projection of the output, with all parameters end to end."""
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    (output * weights).sum().backward()
    found = [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]
    return torch.cat([gradient.flatten() for gradient in found])


def outputs_and_gradients(model, inputs, real=slice(None)):
    output = model(**inputs)[0][real]
    return output, gradients(model, output)


def each_alone(model, tokens, lengths=DOCUMENTS):
    return torch.cat([model(input_ids=part)[0] for part in tokens.split(lengths, 1)], 1)


def generated_logits(model, **options):
    """Five steps from prompts padded on the left."""
    prompts = {"input_ids": random_tokens(2, LENGTH), "attention_mask": padding_mask()[::2]}
    result = model.generate(
        max_new_tokens=5,
        min_new_tokens=5,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **prompts | options,
    )
    return torch.stack(result.logits)
