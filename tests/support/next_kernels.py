"""Plain Python for the book-keeping kernels that vLLM 0.35 has and our 0.32 build lacks. Greedy sampling only."""

import torch


def _batch(slots, starts):
    for row, slot in enumerate(slots.tolist()):
        yield row, slot, int(starts[row]), int(starts[row + 1])


def gather_block_table_cpu(tables, output, slots, num_blocks, padded_rows):
    output[:padded_rows] = 0
    for row, slot in enumerate(slots.tolist()):
        output[row, : num_blocks[slot]] = tables[slot, : num_blocks[slot]]


def compute_slot_mapping_cpu(tables, mapping, slots, starts, positions, block_size, enabled, padding):
    mapping.fill_(padding)
    for _, slot, start, end in _batch(slots, starts) if enabled else ():
        position = positions[start:end]
        mapping[start:end] = tables[slot, position // block_size] * block_size + position % block_size


def prepare_prefill_inputs_cpu(input_ids, next_tokens, slots, starts, tokens, prefill_len, computed):
    for _, slot, start, end in _batch(slots, starts):
        if computed[slot] < prefill_len[slot]:
            input_ids[start:end] = tokens[slot, computed[slot] : computed[slot] + end - start]


def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, seq_lens):
    seq_lens.zero_()
    for row, slot, start, end in _batch(slots, starts):
        seq_lens[row] = computed[slot] + end - start
        positions[start:end] = torch.arange(computed[slot], seq_lens[row])


def prepare_mrope_positions_cpu(positions, prefill_positions, delta, slots, starts, prefill_len, computed):
    dims = len(positions)
    for _, slot, start, end in _batch(slots, starts):
        plain = torch.arange(computed[slot], computed[slot] + end - start)
        prefilling = computed[slot] < prefill_len[slot]
        positions[:, start:end] = (
            prefill_positions[dims * slot : dims * (slot + 1), plain] if prefilling else plain + delta[slot]
        )


def combine_sampled_and_draft_tokens_cpu(input_ids, slots, last_sampled, starts, seq_lens, prefill_len, *_):
    for row, slot, _, end in _batch(slots, starts):
        if seq_lens[row] > prefill_len[slot]:
            input_ids[end - 1] = last_sampled[slot]
    return starts[1 : len(slots) + 1].long() - 1


def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


def post_update_cpu(slots, computed, last_sampled, counts, sampled, num_sampled, rejected, starts, tokens, total_len):
    for row, slot, start, end in _batch(slots, starts):
        computed[slot] += end - start
        if num_sampled[row]:
            tokens[slot, total_len[slot]] = last_sampled[slot] = sampled[row, 0]
            total_len[slot] += 1
