"""The command that tries a style vector, as the report and the terminal suggest it."""

import shlex
from pathlib import Path

from jobs.report.comparison import Protocol
from jobs.wording import EXAMPLE_PROMPT
from steering.evaluation.results import Verdict


def generate_command(run: Path, verdict: Verdict, protocol: Protocol) -> str:
    """With the prompt's settings, since the strength was chosen under them."""
    options = {
        "--vector": run / verdict.file,
        "--prompt-template": protocol.prompt_template,
        "--system": protocol.system,
    }
    words = [word for flag, value in options.items() if value for word in (flag, str(value))]
    return shlex.join(["stylevec", "generate", EXAMPLE_PROMPT, *words, *["--thinking"] * protocol.thinking])
