"""Entry point of the recall benchmarks: python -m bench [MEASURE] [--data DIRECTORY]"""

import argparse
from pathlib import Path

from platformdirs import user_cache_path

from bench import corpus, daemon, floor, quality, scale, speed


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description="Measure recall. See docs/benchmarks.md.")
    parser.add_argument(
        "measure", nargs="?", default="speed", choices=["speed", "daemon", "scale", "quality", "floor"]
    )
    parser.add_argument("--data", type=Path, help="a directory of labelled conversations")
    parser.add_argument("--sizes", type=int, nargs="+", help="messages in the space")
    parser.add_argument(
        "--cache",
        type=Path,
        default=user_cache_path("memoryd-bench"),
        help="directory for cached embeddings and databases",
    )
    args = parser.parse_args()
    if args.measure in ("quality", "floor") and not args.data:
        parser.error(f"{args.measure} needs --data")
    chats = corpus.load_conversations(args.data) if args.data else corpus.build_fallback_corpus()
    match args.measure:
        case "speed":
            speed.run_benchmark(chats, args.sizes or speed.SIZES, args.cache)
        case "daemon":
            for size in args.sizes or speed.SIZES[-1:]:
                daemon.run_benchmark(chats, size, args.cache)
        case "scale":
            scale.run_benchmark(chats, [(1, size) for size in args.sizes] if args.sizes else scale.SHAPES)
        case "quality":
            quality.run_benchmark(chats, args.cache)
        case "floor":
            floor.run_benchmark(chats, args.cache)


if __name__ == "__main__":
    main()
