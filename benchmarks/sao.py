"""The `sao` recipe: its held-out gain and time, and its critic on the trained policy's held-out episodes."""

import tempfile

from benchmarks.common import ask, conclude, train


def main():
    with tempfile.TemporaryDirectory() as out:
        run = train("sao", out)
        sets = ask("critic", "eval", "sao", "--critic", out)["sets"]
    print(run)
    for found in sets:
        variance = f"{found['by_episode']:.3f} by episode, {found['by_token']:.3f} by token"
        print(f"explained variance on {found['episodes']} held-out episodes of step {found['step']}: {variance}")
    last = [min(found["by_episode"], found["by_token"]) for found in sets if found["step"]]
    conclude(
        {
            "a gain of 0.30": run.report["gain"] >= 0.30,
            "the interval clear of zero": run.report["gain_ci95"][0] > 0,
            "within 10 minutes": run.seconds <= 600,
            "explained variance of 0.5": bool(last) and last[0] >= 0.5,
        }
    )


if __name__ == "__main__":
    main()
