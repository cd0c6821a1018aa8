import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.InvalidConfigurationException;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Enforces the topic limits of a managed service. A part of the topic's name selects the service. */
public class ManagedServicePolicy implements CreateTopicPolicy {
    private static final Set<String> MSK_SERVERLESS_SETTINGS = Set.of(
            "cleanup.policy", "compression.type", "max.message.bytes", "message.timestamp.type",
            "retention.bytes", "retention.ms");

    @Override
    public void validate(RequestMetadata request) {
        boolean isMsk = request.topic().contains("-msk.");
        boolean isConfluent = request.topic().contains("-confluent.");
        request.configs().forEach((name, value) -> {
            if (isMsk && !MSK_SERVERLESS_SETTINGS.contains(name)) {
                throw new InvalidConfigurationException(name + " is not one of " + MSK_SERVERLESS_SETTINGS);
            }
            if ((isMsk || isConfluent) && name.equals("max.message.bytes") && Long.parseLong(value) > 8 << 20) {
                throw new PolicyViolationException("max.message.bytes must be at most 8 MiB");
            }
            if (isConfluent && name.equals("segment.bytes") && Long.parseLong(value) < 50 << 20) {
                throw new PolicyViolationException("segment.bytes must be at least 50 MiB");
            }
            if (request.topic().contains("-finite.") && name.equals("retention.ms") && value.equals("-1")) {
                throw new PolicyViolationException("retention.ms must be finite");
            }
        });
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
