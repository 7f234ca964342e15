"""Attention's arguments for one call, against attention written out in PyTorch."""

import ottava.pytorch as te
import pytest
import torch
from layers import HIDDEN, assert_identical, tokens

HEADS, CHANNELS = 4, 8


def reference(query, key, value, hidden, bias=0.0):
    scores = torch.einsum("qbhd,kbhd->bhqk", query, key) / CHANNELS**0.5 + bias
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("bhqk,kbhd->qbhd", weights, value).flatten(2)


@pytest.fixture
def qkv(device):
    """5 queries and 7 keys."""
    return [torch.randn(length, 2, HEADS, CHANNELS, device=device) for length in (5, 7, 7)]


def distances(device):
    """How far each key lies after each query, from the top left."""
    return torch.arange(7, device=device) - torch.arange(5, device=device)[:, None]


def test_one_module_follows_each_calls_mask_type_and_window(device, qkv):
    attention = te.DotProductAttention(HEADS, CHANNELS)
    after = distances(device)
    arbitrary = torch.rand(2, 1, 5, 7, device=device) < 0.3
    for options, hidden in [
        ({}, after > 0),
        ({"attn_mask_type": "no_mask"}, after > 7),
        ({"attn_mask_type": "causal_bottom_right"}, after > 2),
        ({"window_size": (1, 0)}, (after > 0) | (after < -1)),
        ({"attn_mask_type": "no_mask", "window_size": (1, 1)}, (after - 2).abs() > 1),
        ({"attn_mask_type": "no_mask", "window_size": (1, 1), "bottom_right_diagonal": False}, after.abs() > 1),
        ({"attn_mask_type": "arbitrary", "attention_mask": arbitrary}, arbitrary),
    ]:
        torch.testing.assert_close(attention(*qkv, **options), reference(*qkv, hidden), msg=str(options))


@pytest.mark.parametrize("by_lengths", [False, True])
def test_the_bottom_right_diagonal_follows_the_true_lengths(device, qkv, by_lengths):
    query_lengths, key_lengths = (torch.tensor(each, device=device).view(2, 1, 1, 1) for each in ([2, 5], [7, 6]))
    query_padding = torch.arange(5, device=device) >= query_lengths
    key_padding = torch.arange(7, device=device) >= key_lengths
    hidden = query_padding.mT | key_padding | (distances(device) > key_lengths - query_lengths)
    options = {"attention_mask": (query_padding, key_padding)}
    if by_lengths:
        offsets = torch.tensor([[0, 2, 7], [0, 7, 13]], device=device)
        options = {"cu_seqlens_q": offsets[0], "cu_seqlens_kv": offsets[1]}
    attention = te.DotProductAttention(HEADS, CHANNELS, attn_mask_type="padding_causal_bottom_right")
    torch.testing.assert_close(attention(*qkv, **options), reference(*qkv, hidden))


def test_alibi_takes_the_callers_slopes(device, qkv):
    slopes = torch.rand(HEADS, device=device)
    output = te.DotProductAttention(HEADS, CHANNELS)(*qkv, core_attention_bias_type="alibi", alibi_slopes=slopes)
    after = distances(device)
    torch.testing.assert_close(output, reference(*qkv, after > 0, -slopes[:, None, None] * after.abs()))


def test_packed_inputs_are_the_separate_ones(device):
    attention = te.DotProductAttention(HEADS, CHANNELS)
    packed = torch.randn(5, 2, 3, HEADS, CHANNELS, device=device)
    expected = attention(*packed.unbind(2))
    assert_identical(attention(qkv_layer=packed), expected)
    assert_identical(attention(packed[:, :, 0], kv_layer=packed[:, :, 1:]), expected)


def test_a_mask_beside_a_causal_type_is_not_used_and_says_so(device, qkv):
    attention = te.DotProductAttention(HEADS, CHANNELS)
    with pytest.warns(UserWarning, match="not used with the mask type causal"):
        assert_identical(attention(*qkv, torch.ones(2, 1, 5, 7, device=device)), attention(*qkv))


def test_a_decoder_hides_the_encoders_padding(device):
    layer = te.TransformerLayer(HIDDEN, 64, HEADS, layer_type="decoder", device=device).eval()
    x, encoded = tokens(device), tokens(device)
    padding = (torch.arange(6, device=device) >= 4).expand(2, 1, 1, 6)
    masks = (torch.zeros_like(padding), padding)
    padded = layer(x, encoder_output=encoded, enc_dec_attn_mask=masks, enc_dec_attn_mask_type="padding")
    torch.testing.assert_close(padded, layer(x, encoder_output=encoded[:4]))


def test_rotary_tables_interpolate_and_survive_a_16_bit_model():
    plain = te.RotaryPositionEmbedding(8)
    assert plain(3, offset=2)[1].flatten().tolist() == pytest.approx([3, 0.3, 0.03, 0.003] * 2)
    stretched = te.RotaryPositionEmbedding(8, seq_len_interpolation_factor=2, pretrained_max_position_embeddings=4)
    torch.testing.assert_close([stretched(8), stretched(16)], [plain(8) / 2, plain(16) / 4])
    assert_identical(te.RotaryPositionEmbedding(8).bfloat16()(1000), plain(1000))
