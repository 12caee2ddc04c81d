import java.util.stream.IntStream;

public class Main {
    static volatile byte[] garbage;

    public static void main(String[] args) throws Exception {
        // A heap that was sized by the host's memory would not be collected in time.
        int churned = 0;
        for (; churned < 1000; churned++) garbage = new byte[400_000];
        String child = new String(new ProcessBuilder("echo", "hi").start().getInputStream().readAllBytes()).trim();
        int sum = IntStream.range(0, 1000).parallel().sum();
        System.out.printf("{\"churned\": %d, \"child\": \"%s\", \"sum\": %d}", churned, child, sum);
    }
}
