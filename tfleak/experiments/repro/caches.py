"""Recipes for memory that TensorFlow's native code keeps: kernels, XLA programs and tables."""

from tfleak.experiments.repro.draft import CannotRebuild, Draft, Original
from tfleak.experiments.repro.script_text import loop


def kernel_cache(original: Original) -> Draft:
    steps = 16_000 if original.is_before(2, 5) else 2000  # kernels were far smaller before 2.5
    return Draft(
        "Eager execution caches a kernel for each new value of an op's attribute.",
        loop("step", steps, ["tf.random.uniform([2], seed=step)"]),
    )


def xla_shapes(original: Original) -> Draft:
    body = [
        f"@tf.function(input_signature=[tf.TensorSpec([None, 16])], {original.jit_compile}=True)",
        "def compute(x):",
        "    for _ in range(8):",
        "        x = tf.nn.softmax(tf.matmul(tf.matmul(x, x, transpose_b=True), x))",
        "    return x",
        "",
        "",
        *loop("step", 80, ["compute(tf.ones([step + 1, 16]))"]),
    ]
    return Draft("XLA compiles a function for each new shape, and keeps every program.", body)


def onednn_cache(original: Original) -> Draft:
    body = [
        "kernels = [tf.ones([3, 3, width, width + 1]) for width in range(1, 7)]",
        "",
        "",
        "@tf.function(input_signature=[tf.TensorSpec([1, None, None, 1])])",
        "def compute(image):",
        "    for kernel in kernels:",
        '        image = tf.nn.conv2d(image, kernel, 1, "SAME")',
        "    return image",
        "",
        "",
        *loop("step", 240, ["compute(tf.ones([1, 3 + step % 20, 3 + step // 20, 1]))"]),
    ]
    title = "oneDNN prepares a kernel for each new input shape, and keeps it."
    return Draft(title, body, environment={"TF_ENABLE_ONEDNN_OPTS": "1"})


def lookup_tables(original: Original) -> Draft:
    if not any(repeat.kind == "table" for repeat in original.process.repeats):
        raise CannotRebuild("the recording does not say what sort of resource it is")
    body = [
        'keys = tf.constant(["word %d" % number for number in range(20000)])',
        "values = tf.range(20000, dtype=tf.int64)",
        *loop(
            "step",
            60,
            [
                "tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), -1)",
                "gc.collect()",
            ],
        ),
    ]
    return Draft("TensorFlow keeps each lookup table after its Python object has gone.", body)
