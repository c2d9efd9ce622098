from tfleak.cli.main import main

main(prog_name="tfleak")
