package transport

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"math/big"
)

var errOtherSecret = errors.New("the stepwatch at the leader's address has another job's secret")

// tlsConfig makes both ends prove that they know the secret, which is the seed of the only key that they accept.
func tlsConfig(secret string) *tls.Config {
	seed := sha256.Sum256([]byte("stepwatch cluster key\x00" + secret))
	privateKey := ed25519.NewKeyFromSeed(seed[:])
	publicKey := privateKey.Public().(ed25519.PublicKey)
	template := &x509.Certificate{SerialNumber: big.NewInt(1)}
	// With this fixed template and a valid key, creating the certificate cannot fail.
	certificate, _ := x509.CreateCertificate(rand.Reader, template, template, publicKey, privateKey)
	return &tls.Config{
		MinVersion:             tls.VersionTLS13,
		Certificates:           []tls.Certificate{{Certificate: [][]byte{certificate}, PrivateKey: privateKey}},
		ClientAuth:             tls.RequireAnyClientCert,
		SessionTicketsDisabled: true,
		// There is no authority or name to verify. VerifyConnection verifies the key instead.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			if len(state.PeerCertificates) == 0 || !publicKey.Equal(state.PeerCertificates[0].PublicKey) {
				return errOtherSecret
			}
			return nil
		},
	}
}
