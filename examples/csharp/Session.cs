using System.Runtime.InteropServices;

// Just enough of ONNX Runtime's C API for one run; it frees nothing. An application would take
// InferenceSession from the Microsoft.ML.OnnxRuntime package, and feed it the same float[].
unsafe class Session
{
    // Positions in the OrtApi table of onnxruntime_c_api.h, which only ever grows.
    const int GetErrorMessage = 2, CreateEnv = 3, CreateSessionFromArray = 8, RunSession = 9;
    const int CreateTensorWithData = 49, GetTensorData = 51, GetElementType = 60;
    const int GetElementCount = 64, GetTypeAndShape = 65, CreateCpuMemoryInfo = 69;
    const int ApiVersion = 17, LogErrors = 3, Float32 = 1;

    readonly nint* api;
    readonly nint session;

    [DllImport("libc")]
    static extern int setenv(string name, string value, int overwrite);

    public Session(string library, byte[] model)
    {
        if (!OperatingSystem.IsWindows())
            setenv("ORT_DISABLE_TELEMETRY", "1", 1);
        nint entry = NativeLibrary.GetExport(NativeLibrary.Load(library), "OrtGetApiBase");
        nint getApi = *((delegate* unmanaged<nint*>)entry)();
        api = ((delegate* unmanaged<uint, nint*>)getApi)(ApiVersion);

        nint environment, created;
        Check(((delegate* unmanaged<int, nint, nint*, nint>)api[CreateEnv])(
            LogErrors, Utf8("example"), &environment));
        fixed (byte* bytes = model)
            Check(((delegate* unmanaged<nint, byte*, nint, nint, nint*, nint>)api[CreateSessionFromArray])(
                environment, bytes, model.Length, 0, &created));
        session = created;
    }

    public float[] Run(string input, string output, long[] shape, float[] values)
    {
        nint memory, fed, result = 0, inputName = Utf8(input), outputName = Utf8(output);
        Check(((delegate* unmanaged<int, int, nint*, nint>)api[CreateCpuMemoryInfo])(0, 0, &memory));
        fixed (float* data = values)
        fixed (long* sizes = shape)
        {
            Check(((delegate* unmanaged<nint, float*, nint, long*, nint, int, nint*, nint>)api[CreateTensorWithData])(
                memory, data, values.Length * sizeof(float), sizes, shape.Length, Float32, &fed));
            Check(((delegate* unmanaged<nint, nint, nint*, nint*, nint, nint*, nint, nint*, nint>)api[RunSession])(
                session, 0, &inputName, &fed, 1, &outputName, 1, &result));
        }

        nint description = Get(GetTypeAndShape, result);
        if (Get(GetElementType, description) != Float32)
            throw new InvalidOperationException($"{output} is not float32; convert with --io float32");
        int count = (int)Get(GetElementCount, description);
        return new Span<float>((void*)Get(GetTensorData, result), count).ToArray();
    }

    nint Get(int getter, nint owner)
    {
        nint value = 0;
        Check(((delegate* unmanaged<nint, nint*, nint>)api[getter])(owner, &value));
        return value;
    }

    void Check(nint status)
    {
        if (status == 0)
            return;
        nint message = ((delegate* unmanaged<nint, nint>)api[GetErrorMessage])(status);
        throw new InvalidOperationException(Marshal.PtrToStringUTF8(message));
    }

    static nint Utf8(string text) => Marshal.StringToCoTaskMemUTF8(text);
}
