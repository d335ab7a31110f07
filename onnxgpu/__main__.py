from onnxgpu.cli.main import main

main(prog_name="onnxgpu")
