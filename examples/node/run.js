// Feeds plain floats to a model's first input, and prints its first output.
import { readFile } from "node:fs/promises";

const [runtime, model, shape, ...values] = process.argv.slice(2);
if (!["node", "web"].includes(runtime) || values.length === 0) {
  console.error("usage: node run.js node|web MODEL SHAPE VALUE...");
  process.exit(2);
}

process.env.ORT_DISABLE_TELEMETRY = "1";
const ort = await import(`onnxruntime-${runtime}`);

const session = await ort.InferenceSession.create(await readFile(model));
const input = new ort.Tensor("float32", Float32Array.from(values), shape.split(",").map(Number));
const outputs = await session.run({ [session.inputNames[0]]: input });

const output = outputs[session.outputNames[0]];
if (output.type !== "float32") {
  throw new Error(`the output is ${output.type}; convert with --io float32`);
}
console.log(output.data.join(" "));
