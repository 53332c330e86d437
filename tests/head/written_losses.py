"""Losses as people write them, of a student's logits, a teacher's, and labels with -100."""

import math

import torch
import torch.nn.functional as F


def _rows(tensor):
    return tensor.reshape(-1, tensor.shape[-1])


def _mean(per_token, labels):
    mask = labels != -100
    return (per_token * mask).sum() / mask.sum()


def _gathered(values, labels):
    return values.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1)


def _log_probabilities(logits, labels):
    return _gathered(F.log_softmax(logits.float(), dim=-1), labels)


def _preference(log_probabilities):
    def loss(logits, teacher, labels):
        ratios = log_probabilities(logits, labels) - log_probabilities(teacher, labels)
        chosen, rejected = (ratios * (labels != -100)).sum(-1).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()

    return loss


def _minus_log_sum_exp(logits, labels):
    return _gathered(logits, labels) - torch.stack([torch.logsumexp(row, -1) for row in logits])


def _row_by_row(logits, labels):
    pairs = zip(logits, labels, strict=True)
    return torch.stack([_gathered(row.log_softmax(-1), wanted) for row, wanted in pairs])


def focal(logits, _, labels):
    chance = _gathered(logits.softmax(-1), labels)
    return _mean(-((1 - chance) ** 2) * chance.log(), labels)


def focal_by_nll(logits, _, labels):
    logs = F.log_softmax(_rows(logits), dim=-1)
    return F.nll_loss((1 - logs.exp()) ** 2 * logs, labels.reshape(-1))


def focal_by_index(logits, _, labels):
    kept = labels != -100
    logs = logits[kept].log_softmax(-1)
    picked = logs[torch.arange(len(logs), device=logs.device), labels[kept]]
    return -((1 - picked.exp()) ** 2 * picked).mean()


def smoothed(logits, _, labels):
    logs = F.log_softmax(logits, -1)
    return _mean(-0.9 * _gathered(logs, labels) - 0.1 * logs.mean(-1), labels)


def with_z_loss_and_entropy(logits, _, labels):
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    penalty = 0.01 * logits.logsumexp(-1) ** 2 - 0.1 * entropy
    return _mean(penalty - _log_probabilities(logits, labels), labels)


def entropy_by_logits(logits, _, labels):
    return _mean(logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1), labels)


def distillation(logits, teacher, labels):
    soft = F.kl_div(
        F.log_softmax(logits / 2, dim=-1), F.softmax(teacher / 2, dim=-1), reduction="batchmean"
    )
    return 0.5 * F.cross_entropy(_rows(logits), labels.reshape(-1)) + 0.5 * 4 * soft


def reverse_kl(logits, teacher, labels):
    each = F.kl_div(
        teacher.log_softmax(-1), logits.log_softmax(-1), reduction="none", log_target=True
    )
    return each[labels != -100].sum() / (labels != -100).sum()


def jensen_shannon(logits, teacher, labels):
    ours, theirs = (logits / 1.5).log_softmax(-1), (teacher / 1.5).log_softmax(-1)
    mixture = torch.logsumexp(torch.stack([ours + math.log(0.7), theirs + math.log(0.3)]), dim=0)
    parts = [F.kl_div(mixture, side, reduction="none", log_target=True) for side in (ours, theirs)]
    return _mean((0.7 * parts[0] + 0.3 * parts[1]).sum(-1), labels)


def jensen_shannon_by_chances(logits, teacher, _):
    ours, theirs = _rows(logits).softmax(-1), _rows(teacher).softmax(-1)
    mixture = (0.5 * (ours + theirs)).log()
    return sum(F.kl_div(mixture, side, reduction="batchmean") for side in (ours, theirs)) / 2


def soft_targets(logits, teacher, _):
    return F.cross_entropy(_rows(logits) / 3, (_rows(teacher) / 3).softmax(-1))


def soft_targets_by_hand(logits, teacher, labels):
    return _mean(-torch.sum(teacher.softmax(-1) * logits.log_softmax(-1), dim=-1), labels)


def unlikelihood(logits, _, labels):
    spared = (1 - logits.softmax(-1)).clamp_min(1e-5).clamp_max(0.99)
    return _mean(-_gathered(spared.log(), labels), labels)


def with_guards(logits, _, labels):
    if torch.isnan(logits).any() or not logits.isfinite().all():
        return logits.new_zeros(())
    weights = (labels != -100).to(logits) * logits.new_tensor(0.5)
    return _mean(-_log_probabilities(logits, labels) * weights.type_as(logits), labels)


def with_nothing_to_score(logits, teacher, labels):
    kept = labels == -7
    soft = F.kl_div(logits[kept].log_softmax(-1), teacher[kept].softmax(-1), reduction="sum")
    picked = logits.log_softmax(-1)[(*kept.nonzero(as_tuple=True), labels[kept])]
    return soft + picked.sum() + focal(logits, None, labels)


def by_masked_select(logits, teacher, labels):
    mask = (labels != -100).unsqueeze(-1).expand_as(logits)
    ours = torch.masked_select(logits, mask).view(-1, logits.size(-1))
    theirs = teacher.masked_select(mask.clone()).view(-1, logits.size(-1))
    return F.kl_div(ours.log_softmax(-1), theirs.softmax(-1), reduction="batchmean")


def guarded_against_infinities(logits, teacher, labels):
    products = teacher.softmax(-1) * logits.log_softmax(-1)
    return _mean(-products.masked_fill(logits.isinf() | teacher.isinf(), 0).sum(-1), labels)


def with_tensors_as_temperatures(logits, teacher, labels):
    learned = 1 + logits.logsumexp(-1, keepdim=True).sigmoid()
    mask, fixed = (labels != -100).unsqueeze(-1), torch.tensor(0.5)
    ours, theirs = (mask * logits / learned).log_softmax(-1), (teacher / fixed).softmax(-1)
    hard = F.cross_entropy(_rows(logits / fixed), labels.reshape(-1))
    return hard + F.kl_div(ours, theirs, reduction="batchmean")


OF_ONE_HEAD = {
    loss.__name__: loss
    for loss in (
        *(focal, focal_by_nll, focal_by_index),
        *(smoothed, with_z_loss_and_entropy, entropy_by_logits, unlikelihood, with_guards),
    )
}
OF_TWO_HEADS = {
    "preference": _preference(_log_probabilities),
    "preference_by_log_sum_exp": _preference(_minus_log_sum_exp),
    "preference_row_by_row": _preference(_row_by_row),
} | {
    loss.__name__: loss
    for loss in (
        *(distillation, reverse_kl, jensen_shannon, jensen_shannon_by_chances),
        *(soft_targets, soft_targets_by_hand, with_nothing_to_score, by_masked_select),
        *(guarded_against_infinities, with_tensors_as_temperatures),
    )
}
LOSSES = OF_ONE_HEAD | OF_TWO_HEADS


def with_loss(base, loss, teacher=None):
    class Written(base):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            tokens, theirs = inputs["input_ids"], None
            outputs = model(input_ids=tokens)
            if teacher is not None:
                with torch.no_grad():
                    theirs = teacher(input_ids=tokens).logits[:, :-1]
            value = loss(outputs.logits[:, :-1], theirs, inputs["labels"][:, 1:])
            return (value, outputs) if return_outputs else value

    return Written
