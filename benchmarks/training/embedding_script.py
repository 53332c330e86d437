"""A sentence-transformers fine-tune that knows nothing of leantrainer. The library ships none."""

import datasets
import sentence_transformers as st
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

parser = transformers.HfArgumentParser(st.SentenceTransformerTrainingArguments)
parser.add_argument("--model_name_or_path")
parser.add_argument("--dataset_name")
args, paths = parser.parse_args_into_dataclasses()
model = st.SentenceTransformer(paths.model_name_or_path)
trainer = st.SentenceTransformerTrainer(
    model=model,
    args=args,
    train_dataset=datasets.load_dataset(paths.dataset_name, split="train"),
    loss=MultipleNegativesRankingLoss(model),
)
trainer.train()
trainer.save_model()
