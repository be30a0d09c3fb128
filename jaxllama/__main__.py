from jaxllama.cli import main

main()
