"""`vllm serve`. vLLM's own command looks its version up by a name that not every build has."""

if __name__ == "__main__":  # vLLM's workers import this module too
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    from vllm.logger import configure_logging_from_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    serve, parser = ServeSubcommand(), FlexibleArgumentParser(prog="vllm")
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    arguments = parser.parse_args()
    configure_logging_from_args(arguments)
    serve.validate(arguments)
    serve.cmd(arguments)
