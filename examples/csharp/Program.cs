// Feeds plain floats to a model, and prints its answer.
if (args.Length < 6)
{
    Console.Error.WriteLine("usage: dotnet run -- LIBRARY MODEL INPUT OUTPUT SHAPE VALUE...");
    return 2;
}

long[] shape = args[4].Split(',').Select(long.Parse).ToArray();
float[] values = args[5..].Select(float.Parse).ToArray();
try
{
    var session = new Session(library: args[0], model: File.ReadAllBytes(args[1]));
    float[] answer = session.Run(input: args[2], output: args[3], shape, values);
    Console.WriteLine(string.Join(' ', answer));
    return 0;
}
catch (InvalidOperationException error)
{
    Console.Error.WriteLine(error.Message);
    return 1;
}
