package main

import (
	"crypto/tls"
	"crypto/x509"
	"os"
	"strings"

	"github.com/IBM/sarama"
	"github.com/xdg-go/scram"
)

// secure applies one of librdkafka's security settings, and says whether it was one.
func secure(config *sarama.Config, key, value string) bool {
	net := &config.Net
	if net.TLS.Config == nil && strings.HasPrefix(key, "ssl.") {
		net.TLS.Config = &tls.Config{RootCAs: x509.NewCertPool()}
	}
	switch key {
	case "security.protocol":
		net.TLS.Enable = strings.HasSuffix(value, "SSL")
		net.SASL.Enable = strings.HasPrefix(value, "SASL")
	case "sasl.mechanism":
		net.SASL.Mechanism = sarama.SASLMechanism(value)
		hash := scram.SHA256
		if value == sarama.SASLTypeSCRAMSHA512 {
			hash = scram.SHA512
		}
		net.SASL.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &login{hash: hash} }
	case "sasl.username":
		net.SASL.User = value
	case "sasl.password":
		net.SASL.Password = value
	case "ssl.ca.location":
		text, err := os.ReadFile(value)
		check(err)
		net.TLS.Config.RootCAs.AppendCertsFromPEM(text)
	case "ssl.certificate.location":
		own, err := tls.LoadX509KeyPair(value, value)
		check(err)
		net.TLS.Config.Certificates = []tls.Certificate{own}
	case "ssl.key.location": // The certificate's file has the key too.
	default:
		return false
	}
	return true
}

// sarama leaves SCRAM itself to the application.
type login struct {
	hash scram.HashGeneratorFcn
	*scram.ClientConversation
}

func (l *login) Begin(user, password, actsAs string) error {
	client, err := l.hash.NewClient(user, password, actsAs)
	if err == nil {
		l.ClientConversation = client.NewConversation()
	}
	return err
}
