"""The `meshfleet` command. The MCP server is picked out first, so that it loads none of the CLI."""

import os
import sys


def main() -> None:
    arguments = sys.argv[1:]
    completing = "_MESHFLEET_COMPLETE" in os.environ
    if arguments == ["mcp"] or not (arguments or completing or os.isatty(0)):
        from meshfleet.client.relay import Relay

        try:
            Relay().run()
        except KeyboardInterrupt:
            os._exit(130)
        os._exit(0)  # without waiting for the thread that passes replies
    from meshfleet.cli.app import run

    run()


if __name__ == "__main__":
    main()
