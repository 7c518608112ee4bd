"""Compares our float32 logits with those of transformers. Each half needs only its own libraries.

python huggingface_logits.py record MODEL FILE.npz              with torch and transformers
python huggingface_logits.py compare FILE.npz CONFIG.yml STEP   with this package
"""

import argparse
import sys

import numpy as np

TEXT = (
    "A checkpoint holds the parameters of a model, the state of its optimizer and its place in the data. "
    "When a job is stopped, the next one reads it and carries on: 1, 2, 3, café, naïve, 東京."
)


def record(args: argparse.Namespace) -> int:
    import torch
    import transformers

    network, loading = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, output_loading_info=True
    )
    if problems := {kind: names for kind, names in loading.items() if names}:
        print(f"FAILED: transformers did not load {args.model} cleanly: {problems}", file=sys.stderr)
        return 1
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        np.savez(args.file, tokens=tokens.numpy(), logits=network(tokens).logits.numpy())
    return 0


def compare(args: argparse.Namespace) -> int:
    import jax

    from MaxText import checkpointing, convert, model, pyconfig
    from MaxText.data.tokenizer import Tokenizer

    config = pyconfig.initialize([args.config, "dtype=float32"])
    params = checkpointing.load(
        args.step,
        {"params": model.abstract_params(config)},
        adapt=lambda stored, template: convert.adapt_params(config, stored, template),
    )["params"]
    theirs = np.load(args.file)
    encoder = Tokenizer.read(config.tokenizer_type, config.tokenizer_path).load()
    ids = encoder.encode(TEXT.encode()).tolist()
    if theirs["tokens"][0, -len(ids) :].tolist() != ids:  # theirs may start with a mark
        print("FAILED: the two tokenizers disagree.", file=sys.stderr)
        return 1
    ours = jax.jit(lambda params, tokens: model.logits(config, params, tokens))(params, theirs["tokens"])
    largest = float(np.abs(ours - theirs["logits"]).max())
    print(f"The logits of {len(ids)} tokens differ by at most {largest:.1e}; {args.tolerance:g} is allowed.")
    return 0 if largest <= args.tolerance else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    halves = parser.add_subparsers(required=True)
    for half, names in ((record, ("model", "file")), (compare, ("file", "config", "step"))):
        command = halves.add_parser(half.__name__)
        command.set_defaults(run=half)
        for name in names:
            command.add_argument(name)
    command.add_argument("--tolerance", type=float, default=1e-3)
    args = parser.parse_args()
    return args.run(args)


if __name__ == "__main__":
    sys.exit(main())
