"""Plays scenes, each on a compose stack of its own, and fails if one does not show what it claims."""

import argparse
import signal
import sys

import psycopg

import failures
import herds

SCENES = {
    "deploy-storm": herds.deploy_storm,
    "slow-database": herds.slow_database,
    "stampede": herds.stampede,
    "failover": failures.failover,
    "partition": failures.partition,
    "twenty": failures.twenty,
    "rolling-restart": failures.rolling_restart,
    "cancel": failures.cancel,
}


def main() -> None:
    listing = "\n".join(f"  {name:<17}{scene.__doc__}" for name, scene in SCENES.items())
    parser = argparse.ArgumentParser(
        "scenes/run", description=__doc__, epilog=f"scenes:\n{listing}", formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("scene", nargs="+", choices=[*SCENES, "all"], metavar="SCENE", help="one of these, or all")
    names = parser.parse_args().scene
    # So that the stack is removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failed = []
    for name in SCENES if "all" in names else names:
        print(f"\n== {name}: {SCENES[name].__doc__}")
        try:
            SCENES[name]()
        except (AssertionError, psycopg.Error) as error:
            print(f"FAILED: {error}")
            failed.append(name)
    sys.exit(f"\nFailed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
